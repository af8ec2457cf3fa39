// Colours the comments, strings, numbers and keywords of code. It knows languages only by how they write those.
import { element } from "./dom.js";

const MAX_LENGTH = 100000;
const KEYWORDS = new Set(
    `and as assert async await bool break case catch char class const continue def default defer del do done double elif
    else enum esac except export extends extern false False fi finally float fn for from func function if impl import in
    include int interface is lambda let long match mut namespace new nil None not null NULL or package pass private pub
    public raise return self sizeof static struct switch template then this throw trait true True try type typedef union
    unsigned use using var void while with yield SELECT FROM WHERE JOIN ON GROUP ORDER BY HAVING LIMIT INSERT INTO
    VALUES UPDATE SET DELETE CREATE TABLE AS AND OR NOT`.split(/\s+/),
);

// A string or a comment may lack its end, so that no match is ever given up and tried again further on.
const quoted = (mark) => String.raw`${mark}(?:[^${mark}\\\n]|\\.)*${mark}?`;
const grammar = (comment, ...strings) =>
    new RegExp(String.raw`(${comment})|(${strings.join("|")})|(\d[\w.]*)|[A-Za-z_]\w*`, "gs");
const SLASHES = String.raw`//[^\n]*|/\*.*?(?:\*/|$)`;
const FAMILIES = [
    ["c h cpp c++ cuda java kotlin csharp cs swift scala php json", grammar(SLASHES, quoted('"'), quoted("'"))],
    ["javascript js jsx typescript ts tsx go", grammar(SLASHES, quoted('"'), quoted("'"), "`[^`]*`?")],
    ["rust rs zig", grammar(SLASHES, quoted('"'))],
    [
        "python py ruby perl r julia bash sh shell zsh yaml yml toml make makefile dockerfile",
        grammar(String.raw`(?<!\S)#[^\n]*`, '""".*?(?:"""|$)', quoted('"'), quoted("'")),
    ],
    ["sql lua", grammar(String.raw`--[^\n]*`, quoted('"'), quoted("'"))],
];

// Nodes and strings that together have the code's text.
export function highlight(code, language) {
    const pattern = FAMILIES.find(([names]) => names.split(" ").includes(language.toLowerCase()))?.[1];
    if (!pattern || code.length > MAX_LENGTH) return [code];
    const parts = [];
    let from = 0;
    for (const { 0: text, 1: comment, 2: string, 3: number, index } of code.matchAll(pattern)) {
        const kind = comment ? "comment" : string ? "string" : number ? "number" : KEYWORDS.has(text) && "keyword";
        if (!kind) continue;
        parts.push(code.slice(from, index), element("span", { class: kind }, text));
        from = index + text.length;
    }
    return [...parts, code.slice(from)];
}
