// Builds nodes. A string always becomes a text node: no script of this page hands the browser any markup to parse.

export const byId = (id) => document.getElementById(id);

// `attributes` that are null, undefined or false are left out, and so are such children. "onclick" and its like take
// functions. `children` is an array, since a reply can have more nodes than a call can have arguments.
export function fill(node, attributes = {}, children = []) {
    for (const [name, value] of Object.entries(attributes)) {
        if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
        else if (value != null && value !== false) node.setAttribute(name, value === true ? "" : value);
    }
    for (const child of Array.isArray(children) ? children : [children])
        if (child != null && child !== false) node.append(child);
    return node;
}

export const element = (tag, attributes, children) => fill(document.createElement(tag), attributes, children);

export const drawing = (tag, attributes, children) =>
    fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

// The icons are in index.html.
export const icon = (name) =>
    drawing("svg", { class: "icon", "aria-hidden": "true" }, drawing("use", { href: `#icon-${name}` }));

export const iconButton = (name, label, attributes) =>
    element("button", { type: "button", class: "plain", title: label, "aria-label": label, ...attributes }, icon(name));

// Makes `old` look like `fresh`, and keeps the nodes that it can, with the reader's selection, focus and scrolling.
export function patch(old, fresh) {
    if (old.nodeName !== fresh.nodeName) return old.replaceWith(fresh);
    if (old.nodeType === Node.TEXT_NODE) {
        if (!fresh.data.startsWith(old.data)) old.data = fresh.data;
        else if (fresh.length > old.length) old.appendData(fresh.data.slice(old.length));
        return;
    }
    for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
    for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
    patchChildren(old, [...fresh.childNodes]);
}

export function patchChildren(parent, children) {
    const old = [...parent.childNodes];
    children.forEach((child, i) => (old[i] ? patch(old[i], child) : parent.append(child)));
    for (const extra of old.slice(children.length)) extra.remove();
}

// For screen readers.
export function announce(text) {
    byId("announcer").replaceChildren(element("p", {}, text));
}

// Browsers offer navigator.clipboard only on localhost and over HTTPS, and a gateway on a home network is neither.
export function copy(text, button) {
    const supply = (event) => {
        event.clipboardData.setData("text/plain", text);
        event.preventDefault();
    };
    document.addEventListener("copy", supply);
    const copied = document.execCommand("copy");
    document.removeEventListener("copy", supply);
    announce(copied ? "Copied" : "The browser refused to copy");
    if (!copied) return;
    const use = button.querySelector("use");
    use.setAttribute("href", "#icon-check");
    setTimeout(() => use.setAttribute("href", "#icon-copy"), 1500);
}

// Fits a text area to its text, and calls `submit` on Enter. A touch keyboard has no Shift-Enter, so there Enter
// starts a line.
export function makeEditor(area, submit) {
    area.addEventListener("input", () => fitEditor(area));
    area.addEventListener("keydown", (event) => {
        // Safari has ended the composition before the Enter that confirms it arrives, with the code 229.
        if (event.key !== "Enter" || event.isComposing || event.keyCode === 229 || event.shiftKey) return;
        if (hasTouchKeyboard() && !event.ctrlKey && !event.metaKey) return;
        event.preventDefault();
        submit();
    });
}

export const hasTouchKeyboard = () => matchMedia("(pointer: coarse)").matches;

export function fitEditor(area) {
    // The parent holds its height meanwhile, or the conversation above would scroll.
    area.parentNode.style.minHeight = `${area.parentNode.offsetHeight}px`;
    area.style.height = "auto";
    if (area.scrollHeight) area.style.height = `${area.scrollHeight}px`;
    area.parentNode.style.minHeight = "";
}
