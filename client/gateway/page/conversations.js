// Conversations, each stored by itself so that two tabs can work on two of them. Messages form a tree: an edit or a
// retry adds a version beside the old message, and loses nothing.
import { forget, load, namesUnder, save, watch } from "./storage.js";

const FOLDER = "chat/";
const all = new Map();

// Has the event "change", whose detail is the id of a conversation that another tab has changed, if that is the cause.
export const changes = new EventTarget();
const notify = (detail) => changes.dispatchEvent(new CustomEvent("change", { detail }));

// A message is {parent, role, content}, where `parent` is the index of the one before it, or -1. A reply also has
// `reasoning`, `thought` in seconds, `timings`, and, once it has ended, `finish` and perhaps `error`.
export class Conversation {
    id = Date.now().toString(36) + Math.random().toString(36).slice(2, 6);
    updated = 0;
    messages = [];
    last = -1; // the end of the thread that is shown
    running = null; // while a reply comes in this tab: {reply, controller}

    get title() {
        return this.thread()[0]?.content.trim().slice(0, 120).replace(/\s+/g, " ") ?? "New chat";
    }

    thread() {
        const thread = [];
        for (let at = this.last; at >= 0; at = this.messages[at].parent) thread.push(this.messages[at]);
        return thread.reverse();
    }

    add(message, parent = this.last) {
        this.last = this.messages.push(Object.assign(message, { parent })) - 1;
        return message;
    }

    versions(message) {
        return this.messages.filter((other) => other.parent === message.parent);
    }

    // Goes to the thread that has this message and was written to last.
    choose(message) {
        const within = new Set([this.messages.indexOf(message)]);
        this.messages.forEach(({ parent }, at) => within.has(parent) && within.add(at));
        this.last = [...within].at(-1);
    }

    save() {
        const { id, updated, messages, last } = this;
        all.set(id, this);
        save(FOLDER + id, { updated, messages, last });
    }

    touch() {
        this.updated = Date.now();
        this.save();
        notify();
    }

    remove() {
        this.running?.controller.abort();
        all.delete(this.id);
        forget(FOLDER + this.id);
        notify();
    }

    get exists() {
        return all.get(this.id) === this;
    }
}

function isSound(stored) {
    const fits = (message, at) =>
        typeof message?.content === "string" && Number.isInteger(message.parent) && message.parent < at;
    return Array.isArray(stored?.messages) && stored.messages.every(fits) && stored.messages[stored.last];
}

function read(name) {
    const id = name.slice(FOLDER.length), stored = load(name);
    if (all.get(id)?.running) return;
    if (isSound(stored)) all.set(id, Object.assign(all.get(id) ?? new Conversation(), stored, { id }));
    else all.delete(id);
    notify(id);
}

namesUnder(FOLDER).forEach(read);
watch((name) => name.startsWith(FOLDER) && read(name));

export const findConversation = (id) => all.get(id);

export const listConversations = () => [...all.values()].sort((a, b) => b.updated - a.updated);
