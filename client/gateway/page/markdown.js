// Shows Markdown that grows as it streams. Only the blocks whose text has changed are built again.
import { parseBlocks } from "./blocks.js";
import { copy, element, iconButton, patch } from "./dom.js";
import { formula } from "./formula.js";
import { highlight } from "./highlight.js";
import { spans } from "./spans.js";

function copyCode({ currentTarget: button }) {
    copy(button.closest("figure").querySelector("pre").textContent, button);
}

function item(blocks) {
    const task = blocks[0]?.kind === "paragraph" && /^\[([ xX])\] /.exec(blocks[0].text);
    if (!task) return element("li", {}, blocks.map(build));
    const text = `${task[1] === " " ? "☐" : "☑"} ${blocks[0].text.slice(4)}`;
    return element("li", { class: "task" }, blocks.with(0, { kind: "paragraph", text }).map(build));
}

// Short rows are not padded, which would make a wide head cost its width on every line.
function table({ alignments, head, rows }) {
    const row = (tag, cells) =>
        element("tr", {}, cells.map((cell, i) => element(tag, { class: alignments[i] }, spans(cell, true))));
    const parts = [element("thead", {}, row("th", head)), element("tbody", {}, rows.map((cells) => row("td", cells)))];
    return element("div", { class: "table" }, element("table", {}, parts));
}

function code({ language, text }) {
    const button = iconButton("copy", "Copy code", { onclick: copyCode });
    return element("figure", {}, [
        element("figcaption", {}, [element("span", {}, language || "text"), button]),
        element("pre", {}, element("code", {}, highlight(text, language))),
    ]);
}

const BUILDERS = {
    paragraph: ({ text }) => element("p", { dir: "auto" }, spans(text)),
    // The page has the first two levels for itself.
    heading: ({ level, text }) => element(`h${Math.min(level + 2, 6)}`, { dir: "auto" }, spans(text)),
    rule: () => element("hr"),
    quote: ({ blocks }) => element("blockquote", {}, blocks.map(build)),
    list: ({ start, items }) => element(start === null ? "ul" : "ol", { start: start !== 1 && start }, items.map(item)),
    formula: ({ text }) => element("p", {}, formula(text, true)),
    table,
    code,
};

const build = (block) => BUILDERS[block.kind](block);

const shown = new WeakMap(); // for each container, its blocks' sources

export function showMarkdown(container, text) {
    const blocks = parseBlocks(text), sources = shown.get(container) ?? [], nodes = [...container.children];
    blocks.forEach((block, i) => {
        if (!nodes[i]) container.append(build(block));
        else if (block.source !== sources[i]) patch(nodes[i], build(block));
    });
    for (const extra of nodes.slice(blocks.length)) extra.remove();
    shown.set(container, blocks.map((block) => block.source));
}
