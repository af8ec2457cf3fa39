// One message on the page. `actions` has edit(message, text), retry(message) and choose(message).
import { copy, element, fitEditor, icon, iconButton, makeEditor } from "./dom.js";
import { count, counted, duration, rate } from "./format.js";
import { showMarkdown } from "./markdown.js";

const ENDINGS = {
    length: "The reply reached the limit on tokens, or the end of the context.",
    stopped: "Stopped.",
    undefined: "This reply is unfinished.",
};

function versionSwitch(conversation, message, actions) {
    const versions = conversation.versions(message), at = versions.indexOf(message);
    const step = (name, label, to) =>
        iconButton(name, label, { disabled: !to, "data-idle": true, onclick: () => actions.choose(to, label) });
    return (
        versions.length > 1 &&
        element("span", { class: "versions" }, [
            step("left", "Previous version", versions[at - 1]),
            `${at + 1} / ${versions.length}`,
            step("right", "Next version", versions[at + 1]),
        ])
    );
}

const copyButton = (message) =>
    iconButton("copy", "Copy message", { onclick: (event) => copy(message.content, event.currentTarget) });

function startEditing(node, message, actions) {
    const area = element("textarea", { "aria-label": "Your message", rows: 1, dir: "auto" }, message.content);
    const submit = () => area.value.trim() && actions.edit(message, area.value);
    const cancel = () => {
        editor.remove();
        node.querySelector(".edit").focus();
    };
    const onkeydown = (event) => event.key === "Escape" && !event.isComposing && cancel();
    const editor = element("div", { class: "editor", onkeydown }, [
        area,
        element("div", { class: "row" }, [
            element("button", { type: "button", onclick: cancel }, "Cancel"),
            element("button", { type: "button", class: "primary", "data-idle": true, onclick: submit }, "Send"),
        ]),
    ]);
    node.append(editor);
    makeEditor(area, submit);
    fitEditor(area);
    area.focus();
    area.setSelectionRange(area.value.length, area.value.length);
}

function question(conversation, message, actions) {
    const edit = () => startEditing(node, message, actions);
    const tools = element("footer");
    const node = element("article", { class: "question" }, [
        element("h2", { class: "unseen" }, "You"),
        element("div", { class: "bubble", dir: "auto" }, message.content),
        tools,
    ]);
    tools.append(
        versionSwitch(conversation, message, actions) || "",
        copyButton(message),
        iconButton("edit", "Edit message", { class: "plain edit", "data-idle": true, onclick: edit }),
    );
    return { node, update() {} };
}

function rates({ timings, usage }) {
    if (!timings || !usage) return false;
    const cached = usage.prompt_tokens_details?.cached_tokens;
    const parts = [
        counted(usage.completion_tokens, "token"),
        timings.predicted_per_second > 0 && `${rate(timings.predicted_per_second)} tokens/s`,
        `prompt of ${count(usage.prompt_tokens)}${cached ? ` (${count(cached)} cached)` : ""} in ` +
            duration(timings.prompt_ms / 1000),
    ];
    return element("span", { class: "rates" }, parts.filter(Boolean).join(" · "));
}

function ending(conversation, message, actions) {
    const retry = { "data-idle": true, onclick: () => actions.retry(message) };
    const note = ENDINGS[message.finish] ?? (!message.content && !message.error && "The model gave no answer.");
    return [
        note && element("p", { class: "note" }, note),
        message.error &&
            element("div", { class: "notice error" }, [
                element("p", {}, message.error),
                element("button", { type: "button", ...retry }, "Try again"),
            ]),
        element("footer", {}, [
            versionSwitch(conversation, message, actions),
            Boolean(message.content) && copyButton(message),
            !message.error && iconButton("retry", "Retry", retry),
            rates(message),
        ]),
    ].filter(Boolean);
}

function answer(conversation, message, actions) {
    const label = element("span"), glimpse = element("span", { class: "glimpse", "aria-hidden": "true" });
    const thoughts = element("div", { class: "markdown" }), body = element("div", { class: "markdown content" });
    const summary = element("summary", {}, [icon("right"), label, glimpse]);
    const fold = element("details", { class: "reasoning", ontoggle: () => update() }, [summary, thoughts]);
    const node = element("article", { class: "answer" }, [element("h2", { class: "unseen" }, "The model"), fold, body]);
    let ended = false;

    function update() {
        const running = conversation.running?.reply === message, thinking = running && !message.content;
        const reasoning = message.reasoning?.trim() ?? "";
        node.setAttribute("aria-busy", running);
        node.classList.toggle("waiting", thinking && !reasoning);
        fold.hidden = !reasoning;
        fold.classList.toggle("thinking", thinking);
        const text = thinking ? "Thinking" : `Thought for ${duration(message.thought ?? 0)}`;
        if (label.textContent !== text) label.textContent = text;
        glimpse.textContent = thinking && !fold.open ? reasoning.slice(-160) : "";
        if (fold.open) showMarkdown(thoughts, reasoning);
        showMarkdown(body, message.content);
        if (!running && !ended) node.append(...ending(conversation, message, actions));
        ended = !running;
    }

    update();
    return { node, update };
}

// Gives {node, update()}.
export const messageView = (conversation, message, actions) =>
    (message.role === "user" ? question : answer)(conversation, message, actions);
