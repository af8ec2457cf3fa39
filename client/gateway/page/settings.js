// The settings, which hold for all conversations. A field that is left empty is not sent, so the model's default holds.
import { forgetKey, hasKey } from "./api.js";
import { byId } from "./dom.js";
import { onStatus } from "./status.js";
import { load, save, watch } from "./storage.js";

const form = byId("settings-form"), dialog = byId("settings-dialog");
const fields = [...form.elements].filter((field) => field.name);

function show() {
    const stored = load("settings") ?? {};
    for (const field of fields) field.value = stored[field.name] ?? "";
    apply();
}

function apply() {
    document.documentElement.dataset.theme = form.elements.theme.value;
    dispatchEvent(new Event("theme"));
}

function keep() {
    const valid = fields.filter((field) => field.value && field.validity.valid);
    save("settings", Object.fromEntries(valid.map((field) => [field.name, field.value])));
    apply();
}

function showDefaults(status) {
    for (const field of byId("sampling").elements) field.placeholder = status?.model?.sampling?.[field.name] || "";
}

export const systemPrompt = () => form.elements.system.value.trim();

// The members of a request that the settings give.
export function requestSettings() {
    const numbers = fields.filter((field) => field.type === "number" && field.value && field.validity.valid);
    const request = Object.fromEntries(numbers.map((field) => [field.name, field.valueAsNumber]));
    const thinking = form.elements.thinking.value, effort = form.elements.reasoning_effort.value;
    // Qwen's and GLM's templates have the first name, and DeepSeek's the second.
    if (thinking) request.chat_template_kwargs = { enable_thinking: thinking === "on", thinking: thinking === "on" };
    if (effort) request.reasoning_effort = effort;
    return request;
}

export function startSettings() {
    show();
    onStatus(showDefaults);
    watch((name) => name === "settings" && show());
    for (const field of fields) field.addEventListener("input", keep);
    // An invalid value is not sent, so it may not stay in sight as if it were.
    dialog.addEventListener("close", () => fields.forEach((field) => field.validity.valid || (field.value = "")));
    byId("open-settings").onclick = () => {
        byId("forget-key").hidden = !hasKey();
        dialog.showModal();
    };
    byId("reset-sampling").onclick = () => {
        for (const field of byId("sampling").elements) field.value = "";
        keep();
    };
    byId("forget-key").onclick = () => {
        forgetKey();
        location.reload();
    };
}
