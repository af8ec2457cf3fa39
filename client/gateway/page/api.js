// Requests to the gateway, with its API key. Addresses are relative, so that a proxy may serve the page under any path.
import { byId } from "./dom.js";
import { forget, load, save } from "./storage.js";

export class Failure extends Error {
    constructor(message, status = 0) {
        super(message);
        this.status = status;
    }
}

let key = load("key", "sessionStorage") ?? load("key") ?? "";
let asking = null;

// Resolves to whether a key was given. Requests that are refused together share one question.
function askForKey() {
    const dialog = byId("key-dialog"), field = byId("key");
    asking ??= new Promise((resolve) => {
        byId("key-refused").hidden = !key;
        dialog.returnValue = field.value = "";
        dialog.showModal();
        dialog.onclose = () => {
            asking = null;
            if (dialog.returnValue === "use") {
                forgetKey();
                key = field.value.trim();
                save("key", key, byId("key-remember").checked ? "localStorage" : "sessionStorage");
            }
            field.value = "";
            resolve(dialog.returnValue === "use");
        };
    });
    return asking;
}

export const hasKey = () => Boolean(key);

export function forgetKey() {
    key = "";
    forget("key");
    forget("key", "sessionStorage");
}

async function refusal(response) {
    const body = await response.json().catch(() => null);
    const message = body?.error?.message ?? `the server answered with status ${response.status}`;
    return new Failure(String(message), response.status);
}

// With `mayAsk`, a refused key is asked for until one works or the question is dismissed.
async function request(path, options, mayAsk) {
    for (;;) {
        const headers = { ...options.headers, ...(key && { Authorization: `Bearer ${key}` }) };
        const response = await fetch(path, { ...options, headers, cache: "no-store" }).catch(() => {
            throw new Failure('cannot reach the gateway; check that "kmoe serve" is running');
        });
        if (response.ok) return response;
        if (response.status !== 401) throw await refusal(response);
        if (!mayAsk || !(await askForKey())) throw new Failure("the gateway needs its API key", 401);
    }
}

export async function fetchStatus(withExperts, mayAsk) {
    return (await request(withExperts ? "status?experts=1" : "status", {}, mayAsk)).json();
}

// The data of server-sent events. The gateway writes each on one line.
async function* events(response) {
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    for (let rest = ""; ; ) {
        const { done, value } = await reader.read().catch(() => ({ done: true }));
        if (done) return;
        const lines = (rest + value).split("\n");
        rest = lines.pop();
        for (const line of lines) if (line.startsWith("data:")) yield line.slice(5).trim();
    }
}

// The chunks of a chat completion.
export async function* streamChat(fields, signal) {
    const body = JSON.stringify({ ...fields, stream: true, stream_options: { include_usage: true } }, (_, value) =>
        typeof value === "string" ? value.toWellFormed() : value,
    );
    const options = { method: "POST", headers: { "Content-Type": "application/json" }, body, signal };
    for await (const data of events(await request("v1/chat/completions", options, true))) {
        if (data === "[DONE]") return;
        const chunk = JSON.parse(data);
        if (chunk.error) throw new Failure(String(chunk.error.message));
        yield chunk;
    }
    throw new Failure("the connection to the gateway broke before the reply was complete");
}

// The gateway's messages start in lower case and have no full stop.
export const sentence = (message) => message.replace(/^(?!kmoe)[a-z]+ /, capitalise).replace(/[^.]$/, "$&.");

const capitalise = (word) => word[0].toUpperCase() + word.slice(1);
