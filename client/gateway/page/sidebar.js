// The list of conversations: to open, search, save as a file and delete. On a narrow screen it is a drawer.
import { shownConversation } from "./chat.js";
import { changes, listConversations } from "./conversations.js";
import { byId, element, iconButton } from "./dom.js";
import { forget } from "./storage.js";

const DAY = 86400000; // milliseconds

function period(time) {
    const days = Math.ceil((new Date().setHours(0, 0, 0, 0) - time) / DAY);
    return days <= 0 ? "Today" : days === 1 ? "Yesterday" : days <= 7 ? "Past week" : "Earlier";
}

function download(conversation) {
    const parts = conversation.thread().map(({ role, content }) => `## ${role}\n\n${content}\n`);
    const href = URL.createObjectURL(new Blob([parts.join("\n")], { type: "text/markdown" }));
    element("a", { href, download: `${conversation.title.slice(0, 60)}.md` }).click();
    URL.revokeObjectURL(href);
}

function confirmRemoval(conversation) {
    const dialog = byId("delete-dialog");
    byId("delete-title").textContent = conversation.title;
    dialog.returnValue = "";
    dialog.onclose = () => {
        if (dialog.returnValue !== "delete") return;
        conversation.remove();
        forget(`draft/${conversation.id}`);
        if (conversation === shownConversation()) location.hash = "#chat";
    };
    dialog.showModal();
}

function entry(conversation) {
    const { id, title } = conversation, here = location.hash === `#chat/${id}`;
    return element("li", { class: conversation.running && "running" }, [
        element("a", { href: `#chat/${id}`, title, dir: "auto", "aria-current": here && "page" }, title),
        iconButton("download", "Save as Markdown", { onclick: () => download(conversation) }),
        iconButton("delete", "Delete chat", { onclick: () => confirmRemoval(conversation) }),
    ]);
}

export function showSidebar() {
    const all = listConversations(), words = byId("search").value.trim().toLowerCase();
    const found = all.filter(({ messages }) => !words || messages.some((m) => m.content.toLowerCase().includes(words)));
    const groups = [...Map.groupBy(found, ({ updated }) => period(updated))];
    const nodes = groups.flatMap(([name, chats]) => [element("h2", {}, name), element("ul", {}, chats.map(entry))]);
    const none = element("p", {}, all.length ? "No chat has that text." : "Your chats are kept in this browser.");
    byId("chats").replaceChildren(...(found.length ? nodes : [none]));
    byId("search").hidden = !all.length;
}

function setDrawer(open) {
    if (document.body.classList.contains("drawer") === open) return;
    document.body.classList.toggle("drawer", open);
    byId("main").inert = open;
    byId("menu").setAttribute("aria-expanded", open);
    byId(open ? "new-chat" : "menu").focus();
}

export function startSidebar() {
    changes.addEventListener("change", showSidebar);
    byId("search").oninput = showSidebar;
    byId("menu").onclick = () => setDrawer(true);
    byId("shade").onclick = byId("close-menu").onclick = () => setDrawer(false);
    byId("sidebar").onclick = ({ target }) => target.closest("a") && setDrawer(false);
    byId("sidebar").onkeydown = ({ key }) => key === "Escape" && setDrawer(false);
    matchMedia("(max-width: 52rem)").onchange = () => setDrawer(false);
}
