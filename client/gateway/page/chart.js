// The rate of prefill or of decode over the last minutes, from the differences between the daemon's totals.
import { byId, drawing, element, patchChildren } from "./dom.js";
import { count, counted, rate } from "./format.js";

const SPAN = 120000, STEP = 1000; // milliseconds: the chart's width, and a bar's
const HEIGHT = 100;

// The least of 1, 2, 4, 6, 8 or 10 times a power of ten that is at least `value`.
function roundUp(value) {
    const power = 10 ** Math.floor(Math.log10(value));
    return [1, 2, 4, 6, 8, 10].find((factor) => factor * power >= value) * power;
}

export class RateChart {
    samples = []; // {from, to, rate}, for each interval with work in it
    before = null;

    constructor(phase) {
        this.phase = phase;
    }

    add(status) {
        if (!status?.rates) return;
        const [tokens, seconds] = ["tokens", "seconds"].map((unit) => status.rates[`${this.phase}_${unit}`]);
        const before = this.before, now = Date.now();
        if (before?.pid === status.pid && tokens > before.tokens && seconds > before.seconds) {
            // A long pass is counted at its end, and so reaches back over readings that showed nothing.
            const spent = seconds - before.seconds, from = now - Math.max(1000 * spent, STEP);
            this.samples.push({ from, to: now, rate: (tokens - before.tokens) / spent });
        }
        this.samples = this.samples.filter(({ to }) => to > now - SPAN);
        this.before = { pid: status.pid, tokens, seconds };
    }

    draw() {
        const { tokens, seconds } = this.before, start = Date.now() - SPAN;
        const top = roundUp(Math.max(1, ...this.samples.map((sample) => sample.rate)));
        const bars = this.samples.map((sample) => {
            const height = (HEIGHT * sample.rate) / top, width = (sample.to - sample.from) / STEP - 0.2;
            const box = { x: (sample.from - start) / STEP, y: HEIGHT - height, width, height };
            return drawing("rect", box, drawing("title", {}, `${rate(sample.rate)} tokens/s`));
        });
        const mean = seconds > 0 ? tokens / seconds : null, latest = this.samples.at(-1)?.rate ?? mean;
        const frame = { viewBox: `0 0 ${SPAN / STEP} ${HEIGHT}`, preserveAspectRatio: "none" };
        const row = (kind, texts) => element("div", { class: kind }, texts.map((text) => element("span", {}, text)));
        patchChildren(byId(this.phase), [
            element("p", { class: "figure" }, [element("strong", {}, latest ? rate(latest) : "–"), " tokens/s"]),
            element("p", {}, mean ? `${rate(mean)} on average over ${counted(tokens, "token")}` : "No tokens yet"),
            element("div", { class: "chart", "aria-hidden": "true" }, [
                row("levels", [bars.length ? count(top) : "", "0"]),
                drawing("svg", frame, bars),
                row("times", ["2 min ago", "1 min", "now"]),
            ]),
        ]);
    }
}
