// How often each expert is chosen: a row for each layer, coloured by an expert's share beside an even one.
import { byId, element } from "./dom.js";
import { count, counted, percent } from "./format.js";

const MIN_WIDTH = 2, MIN_HEIGHT = 6, MAX_HEIGHT = 22, WANTED_HEIGHT = 400; // CSS pixels: of cells, and of all
const canvas = byId("heat"), cursor = byId("heat-cursor"), readout = byId("heat-readout");

let latest = null; // {pid, experts, counts}, where counts is [layers][experts]
let baseline = null; // counts to subtract
let rows = []; // {layer, total, counts, order}, for the layers that route; order[column] is an expert
let place = null; // {row, column} under the pointer or the keyboard's cursor

function arrange() {
    const { experts, counts } = latest;
    rows = [];
    for (let at = 0; at < counts.length; at += experts) {
        const whole = counts.slice(at, at + experts), row = whole.map((n, i) => n - (baseline?.[at + i] ?? 0));
        const order = row.map((_, expert) => expert);
        if (byId("heat-order").value === "use") order.sort((a, b) => row[b] - row[a]);
        if (whole.some(Boolean)) rows.push({ layer: at / experts, total: sum(row), counts: row, order });
    }
}

const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);

// The key has a colour for the unused, and then one for each half doubling from a quarter of an even share to 4 times.
function shade(chosen, total) {
    if (!chosen) return 0;
    return 5 + Math.max(-4, Math.min(4, Math.round(2 * Math.log2((chosen * latest.experts) / total))));
}

function paint() {
    const colours = [...byId("heat-key").querySelectorAll("i")].map((key) => getComputedStyle(key).backgroundColor);
    const cellHeight = Math.max(MIN_HEIGHT, Math.min(MAX_HEIGHT, Math.round(WANTED_HEIGHT / rows.length)));
    byId("heat-plot").style.minWidth = `${MIN_WIDTH * latest.experts}px`;
    canvas.style.height = byId("heat-layers").style.height = `${cellHeight * rows.length}px`;
    canvas.width = Math.round(canvas.clientWidth * devicePixelRatio);
    canvas.height = Math.round(canvas.clientHeight * devicePixelRatio);
    const context = canvas.getContext("2d"), pixel = Math.round(devicePixelRatio);
    const x = (column) => Math.round((column * canvas.width) / latest.experts);
    const y = (row) => Math.round((row * canvas.height) / rows.length);
    const gap = x(1) >= 7 * pixel ? pixel : 0;
    rows.forEach(({ counts, total, order }, row) =>
        order.forEach((expert, column) => {
            context.fillStyle = colours[shade(counts[expert], total)];
            context.fillRect(x(column), y(row), x(column + 1) - x(column) - gap, y(row + 1) - y(row) - pixel);
        }),
    );
}

// Marks every so many of `length` cells, at a power of two that leaves at most `most` marks.
function label(axis, side, length, most, name) {
    const step = 2 ** Math.max(0, Math.ceil(Math.log2(length / most)));
    const marks = [];
    for (let at = 0; at < length; at += step) {
        marks.push(element("span", {}, String(name(at))));
        marks.at(-1).style[side] = `${(100 * (at + 0.5)) / length}%`;
    }
    axis.replaceChildren(...marks);
}

function describe() {
    const total = sum(rows.map((row) => row.total)), quarter = Math.ceil(latest.experts / 4);
    if (!total) return "No token has been routed yet.";
    const busiest = sum(rows.map((row) => sum(row.counts.toSorted((a, b) => b - a).slice(0, quarter))));
    const unused = sum(rows.map((row) => row.counts.filter((chosen) => !chosen).length));
    return (
        `Each layer's busiest ${count(quarter)} of ${count(latest.experts)} take ${percent(busiest, total)} of ` +
        `${counted(total, "choice")}. ${count(unused)} of ${count(rows.length * latest.experts)} are unused.`
    );
}

function point(to) {
    const within = (value, length) => Math.max(0, Math.min(length - 1, Math.floor(value)));
    place = to && rows.length ? { row: within(to.row, rows.length), column: within(to.column, latest.experts) } : null;
    cursor.hidden = !place;
    if (!place) return readout.replaceChildren();
    const { layer, total, counts, order } = rows[place.row], expert = order[place.column];
    const width = 100 / latest.experts, height = canvas.clientHeight / rows.length;
    Object.assign(cursor.style, { left: `${place.column * width}%`, width: `${width}%` });
    Object.assign(cursor.style, { top: `${place.row * height}px`, height: `${height}px` });
    const share = total ? (counts[expert] * latest.experts) / total : 0;
    const text = `Layer ${layer}, expert ${expert}: ${counted(counts[expert], "time")}, ${share.toFixed(2)} × even`;
    if (readout.textContent !== text) readout.textContent = text;
}

function draw() {
    if (!latest || byId("live").hidden) return;
    arrange();
    byId("heat-summary").textContent = describe();
    byId("heat-figure").hidden = !rows.length;
    if (!rows.length) return;
    paint();
    const ranked = byId("heat-order").value === "use";
    label(byId("heat-layers"), "top", rows.length, canvas.clientHeight / 22, (row) => rows[row].layer);
    label(byId("heat-experts"), "left", latest.experts, canvas.clientWidth / 44, (column) => column + ranked);
    byId("heat-axes").textContent = `Layers down, experts across by ${ranked ? "rank" : "number"}`;
    point(place);
}

export function showExperts({ pid, model, state, expert_counts: counts }) {
    byId("experts-card").hidden = !model?.experts || state !== "ready";
    if (!model?.experts || !counts?.length) return;
    if (latest?.pid !== pid) [baseline, byId("heat-since").value] = [null, "start"];
    const same = latest?.pid === pid && counts.every((chosen, i) => chosen === latest.counts[i]);
    latest = { pid, experts: model.experts, counts };
    if (!same) draw();
}

function onKey(event) {
    const move = { ArrowLeft: [0, -1], ArrowRight: [0, 1], ArrowUp: [-1, 0], ArrowDown: [1, 0] }[event.key];
    if (!move) return;
    event.preventDefault();
    const stride = event.shiftKey ? 10 : 1, { row, column } = place ?? { row: 0, column: 0 };
    point(place ? { row: row + stride * move[0], column: column + stride * move[1] } : { row, column });
    cursor.scrollIntoView({ block: "nearest", inline: "nearest" });
}

export function startHeatMap() {
    canvas.onpointermove = canvas.onpointerdown = ({ offsetX, offsetY }) => {
        const row = (offsetY * rows.length) / canvas.clientHeight;
        point({ row, column: (offsetX * latest.experts) / canvas.clientWidth });
    };
    canvas.onpointerleave = ({ pointerType }) => pointerType === "mouse" && point(null);
    canvas.onblur = () => point(null);
    canvas.onkeydown = onKey;
    byId("heat-order").onchange = draw;
    byId("heat-since").onchange = ({ target }) => {
        baseline = target.value === "now" ? latest?.counts : null;
        draw();
    };
    addEventListener("theme", draw);
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
    new ResizeObserver(draw).observe(byId("live"));
}
