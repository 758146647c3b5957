// Pools as stacked bars, and plans.

import { h } from "./dom.js";
import { size } from "./format.js";
import { badge, card, copyButton, facts, findings, prose } from "./parts.js";

export const PARTS = ["weights", "cache", "overhead"];

export const totalOf = (pool) => PARTS.reduce((sum, part) => sum + (pool?.[`${part}_bytes`] ?? 0), 0);

/** Each segment has a label, bytes and a style. When they exceed the pool, a mark shows where it ends. */
export function poolBar(name, device, totalBytes, segments) {
  const shown = segments.filter((segment) => segment.bytes > 0);
  const used = shown.reduce((sum, segment) => sum + segment.bytes, 0);
  const [scale, excess] = [Math.max(totalBytes, used, 1), used - totalBytes];
  const summary = `${size(used)} of ${size(totalBytes)}`;
  return h(
    "div.pool",
    { key: name },
    h(
      "div.pool-name",
      h("b", name),
      device !== "RAM" && h("span.muted", device),
      h("span.figure", summary, excess > 0 && h("b.over", `, ${size(excess)} over`)),
    ),
    h(
      "div.bar",
      { role: "img", "aria-label": `${name}: ${summary}` },
      shown.map(({ label, bytes, style }) =>
        h("i", { key: label, class: style, share: bytes / scale, title: `${label}: ${size(bytes)}` }),
      ),
      excess > 0 && h("i.excess", { share: excess / scale }),
    ),
    h(
      "ul.legend",
      shown.map(({ label, bytes, style }) =>
        h("li", h("i.dot", { class: style }), label, h("span.muted", size(bytes))),
      ),
      excess < 0 && h("li", h("i.dot.free"), "free", h("span.muted", size(-excess))),
    ),
  );
}

export const fitBars = (fit, devices) =>
  fit.pools.map((pool) =>
    poolBar(pool.name, devices[pool.name], pool.capacity_bytes + pool.held_bytes, [
      { label: "other programs", bytes: pool.held_bytes, style: "others" },
      ...PARTS.map((part) => ({ label: part, bytes: pool[`${part}_bytes`], style: part })),
    ]),
  );

export const verdict = (fit) => fit && [h("span.muted", fit.basis), badge(fit.verdict)];

export const planFacts = (plan, ...more) =>
  facts([
    ["Checkpoint", plan.facts && [plan.architecture, plan.facts.quantization, size(plan.facts.size_bytes)].join(", ")],
    ["Engine", plan.engine],
    ["Context", plan.context],
    ["Predicted speed", plan.speed],
    ["To fetch", plan.missing.join("; ")],
    ...more,
  ]);

export function commandCard(plan) {
  const isMiss = plan.fit?.verdict === "no" && plan.reasons.length > 0;
  return (
    plan.command &&
    card(
      isMiss ? "The nearest miss" : "Command",
      copyButton(plan.command),
      h("pre.command", { tabindex: 0 }, plan.command),
      !isMiss &&
        plan.reasons.length > 0 &&
        h(
          "ul.reasons",
          plan.reasons.map((reason) => h("li", prose(reason))),
        ),
    )
  );
}

export const findingsCard = (plan) => plan.findings.length > 0 && card("Findings", null, findings(plan.findings));
