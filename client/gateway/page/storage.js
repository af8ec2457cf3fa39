// What the page keeps in the browser, as JSON. Gateways behind one proxy share an origin, so names have the path.
import { byId } from "./dom.js";

const PREFIX = `kmoe:${new URL(".", location.href).pathname}:`;

// With site data blocked, even naming localStorage throws.
function attempt(action) {
    try {
        return action();
    } catch {
        return null;
    }
}

export const load = (name, area = "localStorage") => attempt(() => JSON.parse(window[area].getItem(PREFIX + name)));

export const forget = (name, area = "localStorage") => attempt(() => window[area].removeItem(PREFIX + name));

const unsaved = new Set();

export function save(name, value, area = "localStorage") {
    const saved = attempt(() => window[area].setItem(PREFIX + name, JSON.stringify(value)) ?? true);
    unsaved[saved ? "delete" : "add"](name);
    byId("unsaved").hidden = !unsaved.size;
}

export function namesUnder(folder) {
    const keys = attempt(() => Object.keys(localStorage)) ?? [];
    return keys.filter((key) => key.startsWith(PREFIX + folder)).map((key) => key.slice(PREFIX.length));
}

// Calls listener(name) when another tab has changed or removed a value.
export function watch(listener) {
    addEventListener("storage", ({ key }) => key?.startsWith(PREFIX) && listener(key.slice(PREFIX.length)));
}
