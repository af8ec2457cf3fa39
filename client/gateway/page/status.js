// Asks for the daemon's status, and shows it in the top bar. It keeps asking only while the page is in sight and
// something is changing or watched, so that an open tab does not wake an idle daemon.
import { fetchStatus, sentence } from "./api.js";
import { byId } from "./dom.js";
import { percent } from "./format.js";

const PERIOD = 1000, PERIOD_WHEN_ABSENT = 3000, EXPERTS_PERIOD = 2500; // milliseconds

const listeners = [];
const reasons = new Set(); // to keep asking: "live", and conversations with a reply under way
let timer, busy = false, again = false, expertsAsked = -Infinity;

// Calls listener(status, failure), of which one is null.
export const onStatus = (listener) => listeners.push(listener);

export function watchStatus(reason, wanted) {
    if (reasons.has(reason) === wanted) return;
    reasons[wanted ? "add" : "delete"](reason);
    expertsAsked = -Infinity;
    refreshStatus();
}

function describe(status, failure) {
    if (failure?.status === 401) return ["off", "Locked"];
    if (failure) return ["off", failure.status === 503 ? "No daemon" : "Offline"];
    if (status.state === "ready") return ["ready", status.vocab_only ? "No weights" : "Ready"];
    if (!status.load?.total_bytes) return ["busy", "Starting"];
    return ["busy", `Loading ${percent(status.load.done_bytes, status.load.total_bytes)}`];
}

function show(status, failure) {
    const [kind, text] = describe(status, failure);
    byId("state").className = kind;
    byId("state").textContent = text;
    if (status?.model) byId("model").textContent = byId("model").title = status.model.name;
    byId("welcome-model").textContent = status?.model?.name ?? "the model";
    byId("trouble").hidden = !failure;
    const trouble = failure ? sentence(failure.message) : "";
    if (byId("trouble-text").textContent !== trouble) byId("trouble-text").textContent = trouble;
    byId("unlock").hidden = failure?.status !== 401;
    for (const listener of listeners) listener(status, failure);
}

export async function refreshStatus(mayAsk = false) {
    clearTimeout(timer);
    again = busy;
    if (busy || (document.hidden && !mayAsk)) return;
    const withExperts = reasons.has("live") && performance.now() - expertsAsked > EXPERTS_PERIOD;
    if (withExperts) expertsAsked = performance.now();
    let status = null, failure = null;
    busy = true;
    try {
        status = await fetchStatus(withExperts, mayAsk);
    } catch (error) {
        failure = error;
    }
    busy = false;
    if (status?.state !== "ready") expertsAsked = -Infinity;
    if (again || (failure?.status !== 401 && (reasons.size || status?.state !== "ready")))
        timer = setTimeout(refreshStatus, again ? 0 : failure ? PERIOD_WHEN_ABSENT : PERIOD);
    show(status, failure);
}

export function startStatus() {
    document.addEventListener("visibilitychange", () => refreshStatus());
    byId("unlock").onclick = () => refreshStatus(true);
    refreshStatus(true);
}
