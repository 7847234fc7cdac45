// The list of one mode's turns.

import { byId } from "./dom.js";
import { TurnView } from "./turn.js";

export class Transcript {
  #views = new WeakMap();
  #inspector;
  #actions;

  constructor(inspector, actions) {
    this.#inspector = inspector;
    this.#actions = actions;
  }

  viewOf(turn) {
    return this.#views.get(turn);
  }

  // With `only`, the other turns are left as they are.
  render(mode, turns, { server, running }, only = null) {
    let previous = null;
    for (const turn of turns) {
      if (!this.#views.has(turn)) this.#views.set(turn, new TurnView(mode, turn, this.#inspector, this.#actions));
      if (!only || turn === only) this.viewOf(turn).render({ server, running, previous, isLast: turn === turns.at(-1) });
      previous = turn.answer ?? previous;
    }
    // An element that is moved loses the focus, so those that stay are not touched.
    const list = byId("turns");
    const wanted = new Set(turns.map((turn) => this.viewOf(turn).element));
    for (const child of [...list.children]) if (!wanted.delete(child)) child.remove();
    list.append(...wanted);
  }
}
