// Asks for the reply to a conversation's thread, and writes it into the conversation as it comes.
import { sentence, streamChat } from "./api.js";
import { requestSettings, systemPrompt } from "./settings.js";
import { watchStatus } from "./status.js";

const SAVE_PERIOD = 3000; // milliseconds

// A reply that failed before its first word is left out. The questions around it are joined, since some templates
// insist that roles alternate.
function requestMessages(thread) {
    const messages = systemPrompt() ? [{ role: "system", content: systemPrompt() }] : [];
    for (const { role, content, reasoning } of thread) {
        if (!content) continue;
        if (messages.at(-1)?.role === role) messages.at(-1).content += `\n\n${content}`;
        else messages.push({ role, content, ...(reasoning && { reasoning_content: reasoning }) });
    }
    return messages;
}

async function receive(reply, chunks, changed) {
    let thinkingSince;
    for await (const { choices, timings, usage } of chunks) {
        const { delta, finish_reason: finish } = choices?.[0] ?? {};
        if (delta?.reasoning_content) {
            thinkingSince ??= performance.now();
            reply.reasoning += delta.reasoning_content;
            reply.thought = (performance.now() - thinkingSince) / 1000;
        }
        reply.content += delta?.content ?? "";
        Object.assign(reply, finish && { finish }, timings && { timings }, usage && { usage });
        changed();
    }
}

// The conversation is running by the time that this returns its promise, which gives the reply and never fails.
export async function generate(conversation, changed) {
    const request = { messages: requestMessages(conversation.thread()), ...requestSettings() };
    const reply = conversation.add({ role: "assistant", content: "", reasoning: "" });
    const controller = new AbortController();
    const saver = setInterval(() => conversation.exists && conversation.save(), SAVE_PERIOD);
    conversation.running = { reply, controller };
    conversation.touch();
    watchStatus(conversation, true);
    try {
        await receive(reply, streamChat(request, controller.signal), changed);
    } catch (error) {
        reply.finish = controller.signal.aborted ? "stopped" : "error";
        if (!controller.signal.aborted) reply.error = sentence(error.message);
    }
    controller.abort();
    clearInterval(saver);
    conversation.running = null;
    if (conversation.exists) conversation.touch();
    watchStatus(conversation, false);
    return reply;
}
