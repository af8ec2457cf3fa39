// Cuts Markdown into blocks. A line is looked at a few times for each quote or list around it, and those nest at most
// MAX_DEPTH deep, so the time is linear. No pattern here may be able to match the same text in two ways.

const MAX_DEPTH = 12;
const FENCE = /^( *)(`{3,}(?!`)|~{3,}(?!~))(.*)$/s;
const HEADING = /^ {0,3}(#{1,6})(?: (.*))?$/s;
const UNDERLINE = /^ {0,3}(?:={2,}|-{3,}) *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( {0,3})(?:[-+*]|(\d{1,9})[.)])( +|$)/;
const FORMULA_ENDS = new Map([["$$", "$$"], ["\\[", "\\]"]]);

const indentOf = (line) => line.search(/[^ ]|$/);
const isBlank = (line) => !line.trim();
const outdent = (line, columns) => line.slice(Math.min(columns, indentOf(line)));
const isRule = (line) => indentOf(line) < 4 && /^(?:-{3,}|\*{3,}|_{3,})$/.test(line.replaceAll(" ", ""));

function openingFence(line) {
    const match = FENCE.exec(line);
    return match && !(match[2][0] === "`" && match[3].includes("`")) ? match : null;
}

// Tabs stay in code, where a makefile needs them, so they count as spaces only where a list looks for its lines.
const expandTabs = (line) => line.replace(/^[ \t]+/, (blanks) => blanks.replaceAll("\t", "    "));

function cells(line) {
    const parts = line.trim().replace(/^\|/, "").split(/(?<!\\)\|/);
    if (parts.length > 1 && !parts.at(-1)) parts.pop();
    return parts.map((cell) => cell.trim().replaceAll("\\|", "|"));
}

// The columns' alignments, if a table starts at this line.
function tableAt(lines, at) {
    if (!lines[at].includes("|") || !lines[at + 1]?.includes("|")) return null;
    const marks = cells(lines[at + 1]);
    if (!marks.every((mark) => /^:?-+:?$/.test(mark)) || marks.length !== cells(lines[at]).length) return null;
    return marks.map((mark) => (mark.endsWith(":") ? (mark.startsWith(":") ? "center" : "right") : null));
}

function startsBlock(line) {
    return (
        openingFence(line) || HEADING.test(line) || isRule(line) || QUOTE.test(line) || ITEM.test(line) ||
        FORMULA_ENDS.has(line.trim())
    );
}

function endOfRun(lines, at, belongs) {
    while (at < lines.length && belongs(lines[at], at)) at++;
    return at;
}

// Each reader gives the block that starts at lines[at], with `end` as the line after it, or else nothing.

function readFence(lines, at) {
    const match = indentOf(lines[at]) < 4 && openingFence(lines[at]);
    if (!match) return null;
    const [, indent, fence, info] = match;
    const closes = (line) =>
        indentOf(line) < indent.length + 4 && line.trim().startsWith(fence) && !line.replaceAll(fence[0], "").trim();
    const last = endOfRun(lines, at + 1, (line) => !closes(line));
    const text = lines.slice(at + 1, last).map((line) => outdent(line, indent.length)).join("\n");
    return { kind: "code", language: info.trim().split(" ", 1)[0], text, end: last + 1 };
}

function readIndented(lines, at) {
    if (indentOf(lines[at]) < 4) return null;
    const end = endOfRun(lines, at, (line) => indentOf(line) >= 4 || isBlank(line));
    const text = lines.slice(at, end).map((line) => outdent(line, 4)).join("\n").trimEnd();
    return { kind: "code", language: "", text, end };
}

function readFormula(lines, at) {
    const closer = FORMULA_ENDS.get(lines[at].trim());
    if (!closer) return null;
    const last = endOfRun(lines, at + 1, (line) => line.trim() !== closer && !isBlank(line));
    return { kind: "formula", text: lines.slice(at + 1, last).join("\n"), end: last + 1 };
}

function readHeading(lines, at) {
    const match = HEADING.exec(lines[at]);
    const text = match && (match[2] ?? "").trim().replace(/ #+$/, "");
    return match && { kind: "heading", level: match[1].length, text, end: at + 1 };
}

const readRule = (lines, at) => isRule(lines[at]) && { kind: "rule", end: at + 1 };

function readQuote(lines, at, depth) {
    if (depth >= MAX_DEPTH || !QUOTE.test(lines[at])) return null;
    const end = endOfRun(lines, at, (line) => QUOTE.test(line));
    const inner = lines.slice(at, end).map((line) => line.replace(QUOTE, ""));
    return { kind: "quote", blocks: readBlocks(inner, depth + 1), end };
}

// Models indent by two under "1. " too, which CommonMark would take for a new list.
function readItem(lines, at, [whole, indent, , gap]) {
    const width = gap.length > 4 ? whole.length - gap.length + 1 : whole.length;
    const inner = [lines[at].slice(width)];
    let end = at + 1;
    for (let next = end; next < lines.length; next++) {
        const line = lines[next].startsWith("\t") ? expandTabs(lines[next]) : lines[next];
        const runsOn = next === end && !startsBlock(line) && !tableAt(lines, next);
        if (!isBlank(line) && indentOf(line) < indent.length + 2 && !runsOn) break;
        inner.push(outdent(line, width));
        if (!isBlank(line)) end = next + 1;
    }
    return { inner: inner.slice(0, end - at), end };
}

function readList(lines, at, depth) {
    const first = depth < MAX_DEPTH && ITEM.exec(lines[at]);
    if (!first) return null;
    const list = { kind: "list", start: first[2] ? Number(first[2]) : null, items: [], end: at };
    for (let next = at; next < lines.length; next = endOfRun(lines, list.end, isBlank)) {
        const match = ITEM.exec(lines[next]);
        if (!match || !match[2] !== !first[2] || isRule(lines[next])) break;
        const { inner, end } = readItem(lines, next, match);
        list.items.push(readBlocks(inner, depth + 1));
        list.end = end;
    }
    return list;
}

function readTable(lines, at) {
    const alignments = tableAt(lines, at);
    if (!alignments) return null;
    const end = endOfRun(lines, at + 2, (line) => line.includes("|"));
    return { kind: "table", alignments, head: cells(lines[at]), rows: lines.slice(at + 2, end).map(cells), end };
}

function readParagraph(lines, at) {
    const goesOn = (line, next) =>
        !isBlank(line) && !UNDERLINE.test(line) && !(indentOf(line) < 4 && startsBlock(line)) && !tableAt(lines, next);
    const end = endOfRun(lines, at + 1, goesOn);
    const text = lines.slice(at, end).map((line) => line.trim()).join("\n");
    if (!UNDERLINE.test(lines[end] ?? "")) return { kind: "paragraph", text, end };
    return { kind: "heading", level: lines[end].includes("=") ? 1 : 2, text, end: end + 1 };
}

const READERS = [readFence, readIndented, readFormula, readHeading, readRule, readQuote, readList, readTable];

function readBlocks(lines, depth) {
    const blocks = [];
    for (let at = endOfRun(lines, 0, isBlank); at < lines.length; ) {
        let block;
        for (const read of READERS) block ||= read(lines, at, depth);
        block ||= readParagraph(lines, at);
        if (!depth) block.source = lines.slice(at, block.end).join("\n");
        blocks.push(block);
        at = endOfRun(lines, block.end, isBlank);
    }
    return blocks;
}

// Each of the outermost blocks has its own text as `source`.
export const parseBlocks = (text) => readBlocks(text.split(/\r\n?|\n/), 0);
