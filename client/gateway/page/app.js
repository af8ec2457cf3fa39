// Starts the page, and shows the view that the address names: #live, #chat/ID, or else a new chat.
import { openConversation, shownConversation, startChat } from "./chat.js";
import { byId } from "./dom.js";
import { startLive } from "./live.js";
import { startSettings } from "./settings.js";
import { showSidebar, startSidebar } from "./sidebar.js";
import { startStatus, watchStatus } from "./status.js";

function route() {
    const [view, id] = location.hash.slice(1).split("/"), live = view === "live";
    byId("live").hidden = !live;
    byId("chat").hidden = live;
    if (!live) openConversation(id);
    const conversation = shownConversation();
    byId("chat-tab").href = conversation.exists ? `#chat/${conversation.id}` : "#chat";
    byId("chat-tab").ariaCurrent = live ? null : "page";
    byId("live-tab").ariaCurrent = live ? "page" : null;
    // A conversation's title would go into the browser's history, which outlives it and may be synchronised.
    document.title = live ? "Live · kmoe" : "kmoe";
    watchStatus("live", live);
    showSidebar();
}

startSettings();
startChat();
startSidebar();
startLive();
startStatus();
addEventListener("hashchange", route);
route();
