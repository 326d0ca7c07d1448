// The client-side state of a session: a page of the server's account, and the reply in progress.

import { getJson } from "./api.js";

const EARLIER_ROW_COUNT = 500;

const createReply = () => ({ text: "", thinking: "" });

export class SessionModel {
  /** The latest response of /api/account. */
  account = null;
  /** The id of the last stored event from the stream. */
  position = 0;
  /** The latest progress message of each running call, by call id. */
  progress = new Map();
  /** The text that was streamed before a halt, by the index of that halt's row. */
  stoppedTexts = new Map();
  #start = null;
  #reply = createReply();
  #finishedReply = null;
  #discardedText = "";
  #lastLoad = Promise.resolve();

  constructor(id) {
    this.id = id;
  }

  get rows() {
    return this.account.root.children ?? [];
  }

  get status() {
    return this.account.root.status;
  }

  /** The streamed reply that the account does not have yet, or null if no model is replying. */
  get partialReply() {
    if (this.#finishedReply?.position > this.account.position) return this.#finishedReply;
    const step = this.rows.findLast((row) => row.kind === "step");
    const hasOpenCall = step?.children?.some((row) => ["running", "waiting"].includes(row.status));
    if (this.status !== "running" || hasOpenCall) return null;
    return step?.index >= this.position ? createReply() : this.#reply;
  }

  /** Fetch the account, and return whether it changed. Responses are applied in request order. */
  loadAccount(signal, { includeEarlier = false } = {}) {
    const load = async () => {
      const start = includeEarlier ? Math.max(this.#start - EARLIER_ROW_COUNT, 0) : this.#start;
      const version = includeEarlier ? null : this.account?.version;
      const account = await getJson("account", { session: this.id, start, version }, signal);
      if (!account) return false;
      if (!this.account) this.position = account.position;
      this.account = account;
      this.#start = account.start;
      return true;
    };
    return (this.#lastLoad = this.#lastLoad.then(load, load));
  }

  /** Apply a delta from the stream. A stored event, which has an `id`, only ends the reply. */
  applyEvent(id, event) {
    this.position = id || this.position;
    if (event.type === "text" || event.type === "thinking") {
      this.#reply[event.type] += event.text;
    } else if (event.type === "progress") {
      this.progress.set(event.call, event.message);
    } else if (event.type === "step") {
      this.#finishedReply = { ...this.#reply, position: id };
      this.#reply = createReply();
    } else if (event.type === "result" && event.reason === "cancelled" && this.#discardedText) {
      this.stoppedTexts.set(id - 1, this.#discardedText);
    }
    this.#discardedText = event.type === "retry" ? this.#reply.text : "";
    if (event.type === "retry") this.#reply = createReply();
  }
}
