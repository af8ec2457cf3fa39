// The conversation that is shown, and the box to write in.
import { changes, Conversation, findConversation, listConversations } from "./conversations.js";
import { announce, byId, fitEditor, hasTouchKeyboard, makeEditor } from "./dom.js";
import { messageView } from "./message.js";
import { generate } from "./reply.js";
import { scrollToEnd, startScrolling } from "./scroll.js";
import { forget, load, save } from "./storage.js";

const input = byId("input"), thread = byId("thread");
let current = new Conversation();
const views = new Map(); // of the messages that are shown
let painting = false;

const draftName = () => `draft/${current.exists ? current.id : ""}`;

export const shownConversation = () => current;

function showControls() {
    byId("send").hidden = Boolean(current.running);
    byId("send").disabled = !input.value.trim();
    byId("stop").hidden = !current.running;
    thread.classList.toggle("running", Boolean(current.running));
}

// Threads part at one message and never meet again, so the views that remain are the first ones.
function show() {
    const messages = current.thread(), kept = new Set(messages);
    for (const [message, view] of views) {
        if (kept.has(message)) continue;
        view.node.remove();
        views.delete(message);
    }
    for (const message of messages.filter((message) => !views.has(message))) {
        views.set(message, messageView(current, message, actions));
        thread.append(views.get(message).node);
    }
    byId("welcome").hidden = messages.length > 0;
    showControls();
}

// However fast the tokens come and however long the reply is, painting takes at most a fifth of the time.
function paintSoon() {
    if (painting) return;
    painting = true;
    requestAnimationFrame(() => {
        const start = performance.now(), view = views.get(current.running?.reply);
        const shown = lengthOfReply();
        view?.update();
        setTimeout(() => {
            painting = false;
            if (lengthOfReply() !== shown) paintSoon();
        }, 30 + 4 * (performance.now() - start));
    });
}

function lengthOfReply() {
    const reply = current.running?.reply;
    return reply ? reply.content.length + reply.reasoning.length : 0;
}

function focusInput() {
    if (!hasTouchKeyboard()) input.focus();
}

async function ask() {
    const conversation = current, finished = generate(conversation, paintSoon);
    history.replaceState(null, "", `#chat/${conversation.id}`);
    dispatchEvent(new Event("hashchange"));
    show();
    scrollToEnd();
    focusInput();
    announce("The model is replying");
    const reply = await finished;
    if (conversation !== current) return;
    const hadFocus = document.activeElement === byId("stop");
    views.get(reply)?.update();
    showControls();
    if (hadFocus) focusInput();
    announce(reply.error ?? (views.get(reply)?.node.querySelector(".content").innerText || "No answer"));
}

const actions = {
    edit(message, content) {
        if (current.running) return;
        current.add({ role: "user", content }, message.parent);
        ask();
    },
    retry(reply) {
        if (current.running) return;
        current.last = reply.parent;
        // A failure with no text is not worth keeping as a version.
        if (!reply.content && !reply.reasoning && current.messages.at(-1) === reply) current.messages.pop();
        ask();
    },
    choose(message, label) {
        if (current.running) return;
        current.choose(message);
        current.save();
        show();
        const buttons = [...views.get(message).node.querySelectorAll(".versions :enabled")];
        (buttons.find((button) => button.title === label) ?? buttons[0]).focus();
    },
};

function send() {
    if (current.running || !input.value.trim()) return;
    forget(draftName());
    current.add({ role: "user", content: input.value.trimEnd() });
    input.value = "";
    fitEditor(input);
    ask();
}

// Any id that names no conversation gives a new one.
export function openConversation(id) {
    const wanted = findConversation(id) ?? (current.messages.length ? new Conversation() : current);
    if (wanted !== current) {
        current = wanted;
        input.value = load(draftName()) ?? "";
        show();
        scrollToEnd();
    }
    fitEditor(input);
    focusInput();
}

export function startChat() {
    const stop = () => current.running?.controller.abort();
    input.value = load(draftName()) ?? "";
    makeEditor(input, send);
    input.addEventListener("input", () => {
        if (input.value) save(draftName(), input.value);
        else forget(draftName());
        showControls();
    });
    input.addEventListener("keydown", (event) => event.key === "Escape" && !event.isComposing && stop());
    byId("send").onclick = send;
    byId("stop").onclick = stop;
    changes.addEventListener("change", ({ detail }) => detail === current.id && show());
    addEventListener("pagehide", () => listConversations().forEach((chat) => chat.running && chat.save()));
    startScrolling();
    show();
}
