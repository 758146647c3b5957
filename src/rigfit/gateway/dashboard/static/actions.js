// What changes the gateway. A failure is shown until it is dismissed or the next action starts.

import { call } from "./api.js";
import { h } from "./dom.js";
import { plural } from "./format.js";
import { remote } from "./live.js";

export const actions = { failure: null, redraw: () => {} };

export async function act(path, host) {
  actions.failure = null;
  await call(path, { method: "POST", query: { host } }).catch((error) => (actions.failure = error.message));
  actions.redraw();
}

/** `place` is a model's status on one host. With `anywhere`, the fleet chooses where it loads. */
export function loadButton(place, anywhere = false) {
  const [id, isLoaded] = [encodeURIComponent(place.model), place.state !== "stopped" || place.waiting > 0];
  const verb = isLoaded ? "Unload" : "Load";
  function onclick() {
    if (!isLoaded) return act(`api/models/load/${id}`, !anywhere && place.host);
    if (!place.active || confirm(`${place.model} has ${plural(place.active, "open request")}, which will fail.`)) {
      act(`api/models/unload/${id}`, !anywhere && place.host);
    }
  }
  return h("button", { onclick, class: !isLoaded && "primary", "aria-label": `${verb} ${place.model}` }, verb);
}

export const resumeButton = (host) => h("button", { onclick: () => act("api/models/resume", remote(host)) }, "Resume");
