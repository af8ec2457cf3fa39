// The TeX that models commonly write, as MathML nodes. A formula with anything else in it is shown as its source.
import { element, fill } from "./dom.js";

const MAX_LENGTH = 4000, MAX_DEPTH = 24;
const TOKEN = /\\[a-zA-Z]+|\\.|./gsu;

// From entries of the form command:value.
const table = (text) => new Map(text.trim().split(/\s+/).map((entry) => `\\${entry}`.split(":")));
const LETTERS = table(`
    alpha:α beta:β gamma:γ delta:δ epsilon:ϵ varepsilon:ε zeta:ζ eta:η theta:θ iota:ι kappa:κ lambda:λ mu:μ nu:ν xi:ξ
    pi:π rho:ρ sigma:σ tau:τ upsilon:υ phi:ϕ varphi:φ chi:χ psi:ψ omega:ω Gamma:Γ Delta:Δ Theta:Θ Lambda:Λ Xi:Ξ Pi:Π
    Sigma:Σ Phi:Φ Psi:Ψ Omega:Ω infty:∞ partial:∂ nabla:∇ hbar:ℏ ell:ℓ emptyset:∅ top:⊤ angle:∠ triangle:△ %:% $:$ #:#
    _:_ &:&`);
const OPERATORS = table(`
    times:× cdot:⋅ div:÷ pm:± mp:∓ ast:∗ circ:∘ oplus:⊕ otimes:⊗ odot:⊙ le:≤ leq:≤ ge:≥ geq:≥ ne:≠ neq:≠ lt:< gt:> ll:≪
    gg:≫ approx:≈ equiv:≡ sim:∼ cong:≅ propto:∝ in:∈ notin:∉ subset:⊂ subseteq:⊆ supset:⊃ cup:∪ cap:∩ setminus:∖ mid:∣
    forall:∀ exists:∃ neg:¬ land:∧ wedge:∧ lor:∨ vee:∨ perp:⊥ parallel:∥ to:→ rightarrow:→ leftarrow:← gets:← mapsto:↦
    Rightarrow:⇒ Leftarrow:⇐ leftrightarrow:↔ Leftrightarrow:⇔ implies:⟹ iff:⟺ dots:… ldots:… cdots:⋯ vdots:⋮ ddots:⋱
    sum:∑ prod:∏ int:∫ iint:∬ oint:∮ langle:⟨ rangle:⟩ lfloor:⌊ rfloor:⌋ lceil:⌈ rceil:⌉ {:{ }:} |:‖ prime:′ mod:mod
    bmod:mod therefore:∴`);
const ACCENTS = table("hat:^ bar:¯ overline:‾ vec:→ dot:˙ ddot:¨ tilde:~");
const SPACES = table("quad:1 qquad:2 ,:0.17 ;:0.28 !:0").set("\\ ", "0.25").set("\\:", "0.22").set("~", "0.25");
const FUNCTION = /^\\(?:(?:arc)?(?:sin|cos|tan)h?|cot|sec|csc|log|ln|exp|det|gcd|deg|dim|arg|lim|max|min|sup|inf|Pr)$/;
const HAS_LIMITS = /^\\(?:sum|prod|lim|max|min|sup|inf)$/;
const IGNORED = /^\s$|^\\(?:displaystyle|limits|[bB]igg?[lr]?)$/;
const DOUBLE_STRUCK = { C: "ℂ", E: "𝔼", N: "ℕ", P: "ℙ", Q: "ℚ", R: "ℝ", Z: "ℤ" };
const ENVIRONMENTS = new Map(
    Object.entries({ matrix: "", pmatrix: "()", bmatrix: "[]", vmatrix: "||", cases: "{", aligned: "", align: "" }),
);

const math = (tag, children, attributes) =>
    fill(document.createElementNS("http://www.w3.org/1998/Math/MathML", tag), attributes, children);
const fenced = (open, inner, close) => math("mrow", [open && math("mo", open), inner, close && math("mo", close)]);
const named = (name) => math("mrow", [math("mi", name, { mathvariant: "normal" })], { class: "function" });

class Unknown extends Error {}

class Parser {
    constructor(source) {
        this.tokens = (source.match(TOKEN) ?? []).reverse();
        this.depth = 0;
    }

    peek() {
        while (IGNORED.test(this.tokens.at(-1) ?? "")) this.tokens.pop();
        return this.tokens.at(-1);
    }

    next(wanted) {
        const token = this.peek();
        if (token === undefined || (wanted && token !== wanted)) throw new Unknown();
        return this.tokens.pop();
    }

    accept(token) {
        return this.peek() === token && this.next();
    }

    // Up to one of `ends`, which is left unread.
    row(...ends) {
        const children = [];
        while (!ends.includes(this.peek())) children.push(this.scripted());
        return math("mrow", children);
    }

    group(end) {
        const row = this.row(end);
        this.next();
        return row;
    }

    text() {
        this.next("{");
        let text = "";
        for (let token; (token = this.tokens.pop()) !== "}"; text += token.replace("\\", ""))
            if (token === undefined || token === "{" || token.length > 2) throw new Unknown();
        return text;
    }

    scripted() {
        const tags = HAS_LIMITS.test(this.peek()) ? ["munder", "mover", "munderover"] : ["msub", "msup", "msubsup"];
        const base = /^[_^]$/.test(this.peek()) ? math("mrow") : this.number() || this.atom();
        let below = this.accept("_") && this.atom();
        const above = this.accept("^") && this.atom();
        below ||= this.accept("_") && this.atom();
        return below || above ? math(tags[below && above ? 2 : above ? 1 : 0], [base, below, above]) : base;
    }

    number() {
        let digits = "";
        while (/^[\d.]$/.test(this.tokens.at(-1))) digits += this.tokens.pop();
        return digits && math("mn", digits);
    }

    atom() {
        if (++this.depth > MAX_DEPTH) throw new Unknown();
        const token = this.next();
        const node = this.symbol(token) ?? this.command(token);
        this.depth--;
        return node;
    }

    symbol(token) {
        if (/^\d$/.test(token)) return math("mn", token);
        if (/^\p{L}$/u.test(token) || LETTERS.has(token)) return math("mi", LETTERS.get(token) ?? token);
        if (SPACES.has(token)) return math("mspace", [], { width: `${SPACES.get(token)}em` });
        if (FUNCTION.test(token) && !HAS_LIMITS.test(token)) return named(token.slice(1));
        if (FUNCTION.test(token)) return math("mo", token.slice(1), { movablelimits: "true", lspace: "0" });
        if (!OPERATORS.has(token) && /^[\\{}&^_]/.test(token)) return null;
        const sign = OPERATORS.get(token) ?? { "-": "−", "'": "′", "*": "∗" }[token] ?? token;
        return math("mo", sign, { stretchy: "false" });
    }

    command(token) {
        if (ACCENTS.has(token)) return math("mover", [this.atom(), math("mo", ACCENTS.get(token))], { accent: "true" });
        switch (token) {
            case "{": return this.group("}");
            case "\\frac": case "\\dfrac": case "\\tfrac": return math("mfrac", [this.atom(), this.atom()]);
            case "\\binom": return fenced("(", math("mfrac", [this.atom(), this.atom()], { linethickness: "0" }), ")");
            case "\\sqrt": return this.root();
            case "\\text": case "\\textbf": return math("mtext", this.text().replaceAll(" ", "\u00a0"));
            case "\\mathrm": return math("mi", this.text(), { mathvariant: "normal" });
            case "\\operatorname": return named(this.text());
            case "\\mathbb": return math("mi", this.text().replace(/[CENPQRZ]/g, (letter) => DOUBLE_STRUCK[letter]));
            case "\\mathbf": case "\\boldsymbol": return math("mrow", this.atom(), { class: "bold" });
            case "\\mathcal": case "\\mathit": return this.atom();
            case "\\boxed": return math("mrow", this.atom(), { class: "boxed" });
            case "\\pmod": return fenced("(", math("mrow", [named("mod"), this.atom()]), ")");
            case "\\left": return fenced(this.delimiter(), this.group("\\right"), this.delimiter());
            case "\\begin": return this.environment(this.text().replace("*", ""));
            default: throw new Unknown();
        }
    }

    root() {
        const degree = this.accept("[") && this.group("]");
        return math(degree ? "mroot" : "msqrt", [this.atom(), degree]);
    }

    delimiter() {
        const token = this.next();
        if (token[0] === "\\" && !OPERATORS.has(token)) throw new Unknown();
        return token !== "." && (OPERATORS.get(token) ?? token);
    }

    environment(name) {
        if (!ENVIRONMENTS.has(name)) throw new Unknown();
        const rows = [];
        do {
            const cells = [];
            do cells.push(math("mtd", this.row("&", "\\\\", "\\end")));
            while (this.accept("&"));
            rows.push(math("mtr", cells));
        } while (this.accept("\\\\") && this.peek() !== "\\end");
        this.next("\\end");
        this.text();
        const [open, close] = ENVIRONMENTS.get(name);
        return fenced(open, math("mtable", rows, { class: name }), close);
    }
}

export function formula(source, displayed) {
    let node;
    try {
        if (source.length > MAX_LENGTH) throw new Unknown();
        node = math("math", new Parser(source).row(undefined), { display: displayed && "block" });
    } catch (error) {
        if (!(error instanceof Unknown)) throw error;
        node = element("code", {}, source);
    }
    return displayed ? element("span", { class: "formula" }, node) : node;
}
