// Keeps the end of a growing conversation in sight, unless the reader has gone elsewhere in it.
import { byId } from "./dom.js";

const NEAR = 8; // pixels
const scroller = byId("scroller"), button = byId("to-end");
let following = true, lastTop = 0;

const distance = () => scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight;

function settle() {
    if (following) scroller.scrollTop = scroller.scrollHeight;
    lastTop = scroller.scrollTop;
    button.hidden = distance() < 10 * NEAR;
}

export function scrollToEnd() {
    following = true;
    settle();
}

export function startScrolling() {
    scroller.addEventListener("scroll", () => {
        const rose = scroller.scrollTop < lastTop;
        // A conversation that gets shorter makes the view rise too, but leaves it at the very end.
        if (rose && distance() > 1) following = false;
        else if (distance() < NEAR) following = true;
        lastTop = scroller.scrollTop;
        button.hidden = following || distance() < 10 * NEAR;
    });
    // What the reader unfolds or edits stays where it is.
    scroller.addEventListener("click", ({ target }) => {
        if (target.closest("summary, .edit") && !target.closest(".thinking")) following = false;
    });
    button.onclick = scrollToEnd;
    const observer = new ResizeObserver(settle);
    observer.observe(scroller);
    observer.observe(byId("thread"));
}
