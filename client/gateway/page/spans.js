// Turns the Markdown within a block into nodes, in one pass: emphasis, code, formulas and links. HTML stays text.
import { element } from "./dom.js";
import { formula } from "./formula.js";

// Marks that wait for their partners. The bound keeps each search short, and the nodes from nesting without end.
const MAX_OPEN = 32;
const MARK = /\\[\\`*_{}[\]()#+\-.!|<>~$&\n]|`+|\*+|_+|~+|\$\$?|!?\[|[\]<&\n]|\bhttps?:\/\//g;
const TARGET = /\( ?(?:<([^<>\n]*)>|((?:[^\s()]|\([^\s()]*\)){0,2048}))(?: (?:"[^"]*"|'[^']*'))? ?\)/y;
const BRACKETED_URL = /((?:https?|mailto):[^\s<>]+)>/iy;
const BARE_URL = /(?:[^\s<>[\]()`*"\u3000-\u303f\uff00-\uffef]|\([^\s()]*\)){1,2048}/y;
const BREAK = /br ?\/?>/iy;
const ENTITY = /(?:(amp|lt|gt|quot|apos|nbsp)|#(\d{1,6})|#x([\da-f]{1,5}));/iy;
const ENTITIES = { amp: "&", lt: "<", gt: ">", quot: '"', apos: "'", nbsp: "\u00a0" };
// As in Pandoc, so that "$5 and $10" is no formula.
const DOLLAR_FORMULA = /(?!\s)([^$\n`]+)(?<!\s)\$(?!\w)/y;
const FORMULA_ENDS = { $$: "$$", "\\(": "\\)", "\\[": "\\]" };
const PUNCTUATION = /[\p{P}\p{S}]/u;
// Scripts without spaces count as a word's edge, or "**注意：**这里" would keep its stars.
const EDGE = /[\s\p{P}\p{S}\p{sc=Han}\p{sc=Hiragana}\p{sc=Katakana}\p{sc=Hangul}]/u;

// Null unless it is a whole address on the web or for mail.
function link(address, children) {
    const url = URL.canParse(address) ? new URL(address) : null;
    if (!["http:", "https:", "mailto:"].includes(url?.protocol)) return null;
    return element("a", { href: url.href, title: url.href, target: "_blank", rel: "noopener noreferrer" }, children);
}

// Where the runs of backticks start, by their length, the last first.
function indexTicks(text) {
    const runs = new Map();
    for (const { 0: run, index } of [...text.matchAll(/`+/g)].reverse()) {
        if (!runs.has(run.length)) runs.set(run.length, []);
        runs.get(run.length).push(index);
    }
    return runs;
}

class Reader {
    constructor(text, inCell) {
        this.text = text;
        this.inCell = inCell;
        this.at = 0;
        this.nodes = []; // and strings
        this.open = []; // {mark, index}: nodes[index] is what is left of the mark
        this.absent = new Set(); // ends of formulas that the rest of the text lacks
    }

    take(pattern) {
        pattern.lastIndex = this.at;
        const match = pattern.exec(this.text);
        if (match) this.at = pattern.lastIndex;
        return match;
    }

    read() {
        for (let from = 0; ; from = this.at) {
            const match = this.take(MARK);
            this.nodes.push(this.text.slice(from, match?.index));
            if (!match) return this.nodes;
            const node = this.readMark(match[0]) ?? match[0];
            this.nodes.push(node);
        }
    }

    // Each of these gives a node or a string, or nothing if the mark stands for itself.
    readMark(mark) {
        if (mark in FORMULA_ENDS) return this.readFormula(mark) ?? mark.replace("\\", "");
        if (mark.endsWith("\n")) return element("br");
        switch (mark[0]) {
            case "\\": return mark[1];
            case "`": return this.readCode(mark);
            case "$": return this.readDollars();
            case "!": case "[": return this.wait(mark);
            case "]": return this.readLink();
            case "<": return this.readAngle();
            case "&": return this.readEntity();
            case "h": return this.readUrl(mark);
            default: return this.readEmphasis(mark);
        }
    }

    wait(mark, facts) {
        if (this.open.push({ mark, ...facts, index: this.nodes.length }) > MAX_OPEN) this.open.shift();
        return mark;
    }

    readFormula(mark) {
        const closer = FORMULA_ENDS[mark];
        const end = this.absent.has(closer) ? -1 : this.text.indexOf(closer, this.at);
        if (end < 0) {
            this.absent.add(closer);
            return null;
        }
        const source = this.text.slice(this.at, end);
        this.at = end + closer.length;
        return formula(source, mark !== "\\(");
    }

    readDollars() {
        const match = this.take(DOLLAR_FORMULA);
        return match && formula(match[1], false);
    }

    readCode(mark) {
        const starts = (this.ticks ??= indexTicks(this.text)).get(mark.length) ?? [];
        while (starts.at(-1) < this.at) starts.pop();
        if (!starts.length) return null;
        const code = this.text.slice(this.at, starts.at(-1)).replaceAll("\n", " ");
        this.at = starts.at(-1) + mark.length;
        return element("code", {}, code.trim() && code[0] === " " && code.at(-1) === " " ? code.slice(1, -1) : code);
    }

    // An image becomes a link, since fetching it would tell its server what the model had put in the address.
    readLink() {
        const depth = this.open.findLastIndex(({ mark }) => mark.endsWith("["));
        if (depth < 0) return null;
        const [{ mark, index }] = this.open.splice(depth, 1);
        const target = this.take(TARGET);
        if (!target) return null;
        const address = target[1] ?? target[2];
        const node = link(address);
        if (!node) return `]${target[0]}`;
        this.open = this.open.slice(0, depth).filter((outer) => !outer.mark.endsWith("["));
        const label = this.nodes.splice(index).slice(1).filter(Boolean);
        if (mark === "![") node.append("Image: ");
        for (const part of label.length ? label : [address]) node.append(part);
        for (const inner of node.querySelectorAll("a")) inner.replaceWith(inner.textContent);
        return node;
    }

    // A table's cell has no other way to start a line than <br>.
    readAngle() {
        if (this.inCell && this.take(BREAK)) return element("br");
        const match = this.take(BRACKETED_URL);
        return match && (link(match[1], match[1]) ?? `<${match[0]}`);
    }

    readEntity() {
        const [match, name, decimal, hexadecimal] = this.take(ENTITY) ?? [];
        if (!match) return null;
        if (name) return ENTITIES[name.toLowerCase()];
        return String.fromCodePoint((decimal ? Number(decimal) : parseInt(hexadecimal, 16)) || 0xfffd);
    }

    readUrl(scheme) {
        const whole = scheme + (this.take(BARE_URL)?.[0] ?? "");
        let end = whole.length;
        while (".,:;!?'_~".includes(whole[end - 1])) end--;
        this.at -= whole.length - end;
        return link(whole.slice(0, end), whole.slice(0, end)) ?? whole.slice(0, end);
    }

    // CommonMark's rules of flanking, and its rule of three.
    readEmphasis(mark) {
        if (mark[0] === "~" ? mark.length !== 2 : mark.length > 3) return null;
        const before = this.text[this.at - mark.length - 1] ?? " ", after = this.text[this.at] ?? " ";
        const flanks = (inside, outside) =>
            /\S/.test(inside) && (EDGE.test(outside) || (mark[0] !== "_" && !PUNCTUATION.test(inside)));
        const opens = flanks(after, before), closes = flanks(before, after);
        const pairs = (opener) =>
            opener.mark[0] === mark[0] &&
            !((opens || opener.closes) && (opener.length + mark.length) % 3 === 0 && mark.length % 3);
        let left = mark;
        for (let depth; closes && left && (depth = this.open.findLastIndex(pairs)) >= 0; )
            left = this.closeEmphasis(depth, left);
        return left && opens ? this.wait(left, { length: mark.length, closes }) : left;
    }

    // Gives what is left of the closing mark.
    closeEmphasis(depth, mark) {
        const opener = this.open[depth];
        const used = Math.min(opener.mark.length, mark.length, 2);
        const tag = mark[0] === "~" ? "del" : used === 2 ? "strong" : "em";
        const node = element(tag, {}, joinStrings(this.nodes.splice(opener.index + 1)));
        this.nodes[opener.index] = opener.mark = opener.mark.slice(used);
        this.nodes.push(node);
        this.open.length = opener.mark ? depth + 1 : depth;
        return mark.slice(used);
    }
}

function joinStrings(parts) {
    const joined = [];
    for (const part of parts) {
        if (typeof part === "string" && typeof joined.at(-1) === "string") joined[joined.length - 1] += part;
        else if (part) joined.push(part);
    }
    return joined;
}

export const spans = (text, inCell = false) => joinStrings(new Reader(text, inCell).read());
