// The live view: what the daemon holds where, and how fast it works.
import { RateChart } from "./chart.js";
import { byId, element, patchChildren } from "./dom.js";
import { count, counted, duration, percent, size } from "./format.js";
import { showExperts, startHeatMap } from "./heatmap.js";
import { onStatus } from "./status.js";

const charts = ["decode", "prefill"].map((phase) => new RateChart(phase));

// `parts` are [class, amount]. The widths are set afterwards, since the page's policy forbids style attributes.
const bar = (parts, whole) =>
    element("div", { class: "bar", "aria-hidden": "true" }, parts.map(([kind, amount]) =>
        element("span", { class: kind, "data-share": whole ? (100 * amount) / whole : 0 })));

function show(id, nodes) {
    patchChildren(byId(id), nodes.filter(Boolean));
    for (const part of byId(id).querySelectorAll("[data-share]")) part.style.width = `${part.dataset.share}%`;
}

// Rows are [name, value, class of a key's colour], or false.
const facts = (rows, kind = "facts") =>
    element("dl", { class: kind }, rows.filter(Boolean).map(([name, value, key]) =>
        element("div", {}, [element("dt", { class: key && `key ${key}` }, name), element("dd", {}, value)])));

const heading = (name, aside) => element("header", {}, [element("h3", {}, name), element("span", {}, aside)]);

function showSummary({ model, daemon_version: version, uptime_seconds: uptime }) {
    const parts = [
        model?.family,
        model?.layers && counted(model.layers, "layer"),
        model?.experts && `${model.experts_per_token} of ${count(model.experts)} experts a token`,
        model?.layers && !model.experts && "dense",
        `kmoed ${version}, up ${duration(uptime)}`,
    ];
    show("summary", [
        element("h2", {}, model?.name ?? "Reading the model"),
        element("p", {}, parts.filter(Boolean).join(" · ")),
    ]);
}

function showLoad({ state, load }) {
    const progress = byId("load-progress"), speed = load?.seconds ? load.done_bytes / load.seconds : 0;
    byId("load").hidden = state === "ready";
    if (speed) progress.value = load.done_bytes / load.total_bytes;
    else progress.removeAttribute("value");
    byId("load-text").textContent = speed
        ? `${size(load.done_bytes)} of ${size(load.total_bytes)} at ${size(speed)}/s, ` +
          `${duration((load.total_bytes - load.done_bytes) / speed)} left`
        : "Reading headers and planning";
}

function device(device, { layers, experts }) {
    const parts = [["weights", device.weight_bytes], ["cache", device.cache_bytes], ["other", device.other_bytes]];
    const total = parts.reduce((sum, [, bytes]) => sum + bytes, 0);
    return element("div", { class: "device" }, [
        heading(device.name, `${size(total)} of ${size(device.supply_bytes)}`),
        bar(parts, Math.max(total, device.supply_bytes)),
        facts([
            ["Weights", size(device.weight_bytes), "weights"],
            ["KV cache", size(device.cache_bytes), "cache"],
            ["Other", size(device.other_bytes), "other"],
            ["Attention layers", `${device.attention_layers} of ${layers}`],
            experts && ["Experts", count(device.experts)],
            ["Read for a token", size(device.read_bytes_per_token)],
        ], "columns"),
    ]);
}

function showQueue({ queue, rates }) {
    show("queue", [facts([
        ["Running", count(queue.running)],
        ["Waiting", count(queue.waiting)],
        ["Finished", count(queue.finished)],
        ["Preempted", count(queue.preemptions)],
        ["Forward passes", count(rates.passes)],
        rates.drafted_tokens && ["Drafts accepted", percent(rates.accepted_tokens, rates.drafted_tokens)],
    ])]);
}

function showCache({ cache, rates }) {
    show("cache", [
        bar([["cache", cache.used_tokens], ["kept", cache.kept_tokens]], cache.total_tokens),
        facts([
            ["In use", count(cache.used_tokens), "cache"],
            ["Prefix cache", count(cache.kept_tokens), "kept"],
            [`Room, in ${cache.type}`, count(cache.total_tokens)],
            ["Context length", count(cache.context)],
            ["Reused so far", count(rates.cached_tokens)],
        ]),
    ]);
}

function showKernels({ kernels, cache, load, resident_bytes: resident }) {
    show("kernels", [facts([
        ["CPU", kernels.cpu],
        ["Workers", `${counted(kernels.threads, "thread")}, ${counted(kernels.shards, "shard")}`],
        ["GPUs", kernels.gpus ? `${kernels.gpus}${kernels.graphs ? ", with graphs" : ""}` : "none"],
        ["Speculation", kernels.speculation],
        kernels.deferred_experts && ["Deferred experts", count(kernels.deferred_experts)],
        ["Batch size, in tokens", count(cache.chunk)],
        ["Resident", size(resident)],
        load && [load.adopted ? "Adopted in" : "Loaded in", duration(load.seconds)],
    ])]);
}

function expertCache({ experts, slots, follows_routing: follows, hits, misses, link_misses: overLink, uploads, kept }) {
    return element("div", { class: "device" }, [
        heading("Expert cache in VRAM", `${count(experts)} of ${counted(slots, "slot")}`),
        bar([["weights", experts]], slots),
        facts([
            ["Chosen by", follows ? "recent routing" : "the plan"],
            hits + misses && ["Hit rate", percent(hits, hits + misses)],
            overLink && ["Misses over the link", percent(overLink, misses)],
            ["Uploads", count(uploads)],
            ["Kept from prompts", count(kept)],
        ], "columns"),
    ]);
}

function showPlacement({ devices = [], nodes = [], model, expert_cache: cache }) {
    byId("placement-card").hidden = !devices.length;
    const numa = facts(nodes.map(({ id, weight_bytes: bytes }) => [`NUMA node ${id}`, size(bytes)]), "columns nodes");
    const [host, ...cards] = devices.map((each) => device(each, model));
    if (nodes.length) host?.append(numa);
    show("placement", [host, ...cards, ...(cache ? [expertCache(cache)] : [])]);
}

function showStatus(status) {
    byId("live").classList.toggle("stale", !status);
    for (const chart of charts) chart.add(status);
    if (!status) return;
    const working = Boolean(status.queue && status.cache && status.rates && status.kernels);
    for (const part of document.querySelectorAll("#live .working")) part.hidden = !working;
    if (byId("live").hidden) return;
    showSummary(status);
    showLoad(status);
    showPlacement(status);
    showExperts(status);
    if (!working) return;
    for (const chart of charts) chart.draw();
    showQueue(status);
    showCache(status);
    showKernels(status);
}

export function startLive() {
    startHeatMap();
    onStatus(showStatus);
}
