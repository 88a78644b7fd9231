/**
 * Has a server's rules judge this sender's calls.
 *
 * The server keeps nothing of a run, so each answer's `run` goes into the next request. A run's
 * steps go in order, one request at a time. One that can wait goes with the next.
 */

import { now, setTimeout, sleep, waitFor } from "./clock.js";
import { messageOf, report } from "./errors.js";
import { Refused, Unavailable } from "./sending/client.js";
import { limits } from "./sending/outages.js";
import type { Ref } from "./sending/outbox.js";
import type { Sender } from "./sending/sender.js";

const PATH = "/v1/verdicts";
const [MAX_STEPS, REQUEST_BYTES] = [100, 8 << 20];
/** Of steps that nothing waits for. Past either, more are dropped, with a gap. */
const [MAX_WAITING, MAX_WAITING_BYTES] = [10_000, 64 << 20];
const MAX_LOOSE_RUNS = 100_000;
const RETRY = 2000;

export interface Ruling {
  verdict?: "allow" | "annotate" | "ask" | "block";
  results?: { evaluator: string; name: string; verdict: string; error?: string }[];
  timeouts?: Record<string, number>;
  holds?: boolean;
  needs_result?: boolean;
}

interface Answer {
  rules: string | null;
  run: string;
  rulings: Ruling[];
}

/** The API's `CallFacts`, with the JSON of its `content` apart. */
export interface Facts {
  fields: object;
  content: string;
  decision: Ref;
}

export interface Step {
  fields: { action: "judge" | "observe" | "withdraw" | "end"; [name: string]: unknown };
  call: Facts;
  /** It must not be left for the run's next call. */
  isDue?: boolean;
  /** Its call has stopped waiting for it. */
  isDropped?: boolean;
  ruling?: Ruling;
}

/** A sender's part of a run: what the server last said of it, and has yet to be told. */
export class History {
  packed = "";
  /** The run has calls that the server was not told of. */
  isPartial = false;
  agents = 0;
  readonly queue: Step[] = [];
  sending: Promise<void> | undefined;
}

/** Return the JSON of a request or a step, with its member `call`. */
export function withCall(fields: object, { fields: own, content, decision }: Facts): string {
  const place = decision.origin ? { origin: decision.origin, decision: decision.seq } : {};
  const call = `${JSON.stringify({ ...own, ...place }).slice(0, -1)},"content":${content}}`;
  return `${JSON.stringify(fields).slice(0, -1)},"call":${call}}`;
}

export class Verdicts {
  readonly #due = new Set<History>();
  readonly #loose = new Map<string, History>();
  #count = 0;
  #bytes = 0;
  #isScheduled = false;

  constructor(
    private readonly sender: Sender,
    private readonly service: string,
  ) {}

  get mayHaveRules(): boolean {
    return this.sender.rules !== undefined || !this.sender.hasAnswered;
  }

  get hasDue(): boolean {
    return this.#due.size > 0;
  }

  /** Return the history of the calls outside any run that are for one user and conversation. */
  looseHistory(key: string): History {
    const history = this.#loose.get(key) ?? new History();
    this.#loose.delete(key);
    if (this.#loose.size >= MAX_LOOSE_RUNS)
      this.#loose.delete(this.#loose.keys().next().value ?? "");
    this.#loose.set(key, history);
    return history;
  }

  add(history: History, step: Step): void {
    if (step.isDue || step.fields.action === "observe") {
      const size = step.call.content.length;
      if (this.#count >= MAX_WAITING || this.#bytes + size > MAX_WAITING_BYTES) {
        history.isPartial = true;
        this.sender.lose("overflow");
        return;
      }
      [step.isDue, this.#count, this.#bytes] = [true, this.#count + 1, this.#bytes + size];
      this.#due.add(history);
      this.#sendLater(0);
    }
    history.queue.push(step);
  }

  /** Return a step's ruling, after all that is owed to budgets. Rejects if there is none. */
  async judge(history: History, step: Step): Promise<Ruling> {
    const deadline = this.sender.outages.deadline(limits.strict);
    this.add(history, step);
    try {
      for (const other of [...this.#due]) await this.#sendDue(other, deadline);
      await this.#send(history, deadline, () => history.queue.includes(step));
    } finally {
      step.isDropped = true;
    }
    if (!step.ruling) throw new Unavailable("the server did not take the request");
    return step.ruling;
  }

  /** Send all that is due. Returns whether it is sent. */
  async flush(patience = limits.patience): Promise<boolean> {
    try {
      for (const history of [...this.#due]) {
        await this.#sendDue(history, this.sender.outages.deadline(patience));
      }
      return true;
    } catch {
      return false; // the steps stay in their queues
    }
  }

  /** Send all that is due while the thread is blocked. It is for the exit. */
  flushNow(deadline: number): void {
    for (const history of [...this.#due]) {
      while (this.#due.has(history) && Date.now() < deadline) {
        const [taken, sent, body] = this.#next(history);
        const answer =
          body && this.sender.server.postNow<Answer>(PATH, body, deadline - Date.now());
        this.#accept(history, taken, sent, answer || undefined);
      }
    }
  }

  /** One attempt follows another in the background, and none keeps the process alive. */
  #sendLater(delay: number): void {
    if (this.#isScheduled) return;
    this.#isScheduled = true;
    setTimeout(async () => {
      const isReady = (history: History) =>
        !history.sending && history.queue.every((step) => step.call.decision.state !== "waiting");
      let pause = 100;
      try {
        for (const history of [...this.#due]) {
          if (this.#due.has(history) && isReady(history)) await this.#attempt(history);
        }
      } catch {
        pause = RETRY;
      }
      this.#isScheduled = false;
      if (this.#due.size) this.#sendLater(pause);
    }, delay).unref();
  }

  #sendDue(history: History, deadline: number): Promise<void> {
    const last = history.queue.findLast((step) => step.isDue);
    return this.#send(history, deadline, () => !!last && history.queue.includes(last));
  }

  async #send(history: History, deadline: number, isWanted: () => boolean): Promise<void> {
    const { sender } = this;
    while (isWanted()) {
      const unsent = history.queue.findLast((step) => step.call.decision.state === "waiting");
      if (unsent) await sender.deliver(unsent.call.decision, deadline);
      if (unsent?.call.decision.state === "waiting") throw new Unavailable(sender.problem);
      await this.retrying(deadline, async () => {
        if (isWanted()) await (history.sending ?? this.#attempt(history));
      });
    }
  }

  /** Try until there is an answer. Rejects with Refused, or at the deadline with Unavailable. */
  async retrying<T>(deadline: number, request: () => Promise<T>): Promise<T> {
    for (let pause = 50; ; pause = Math.min(pause * 2, 1000)) {
      const answers: T[] = [];
      let problem: unknown;
      const attempt = request().then(
        (value) => answers.push(value),
        (error) => (problem = error),
      );
      await waitFor(attempt, deadline);
      for (const answer of answers) return answer;
      problem ??= new Unavailable(`${this.sender.server.url} has not answered yet`);
      if (!(problem instanceof Unavailable)) throw problem;
      const wait = Math.max(pause, problem.retryAfter);
      if (now() + wait >= deadline) throw problem;
      await sleep(wait);
    }
  }

  /** Post once, and note what that shows of the server's health. */
  async post<T>(path: string, body: string): Promise<T> {
    const [{ outages, server }, began] = [this.sender, now()];
    outages.trying(limits.attempt);
    try {
      const answer = await server.post<T>(path, body, limits.attempt + body.length / 1000);
      outages.answered(began);
      return answer;
    } catch (error) {
      outages.failed(began, error);
      throw error;
    }
  }

  #attempt(history: History): Promise<void> {
    history.sending = this.#sendSome(history).finally(() => {
      history.sending = undefined;
    });
    return history.sending;
  }

  async #sendSome(history: History): Promise<void> {
    const [taken, sent, body] = this.#next(history);
    try {
      this.#accept(history, taken, sent, body ? await this.post<Answer>(PATH, body) : undefined);
    } catch (error) {
      if (!(error instanceof Refused && [400, 413].includes(error.status))) throw error;
      report(`could not have calls evaluated: ${messageOf(error)}`);
      history.isPartial = true;
      this.sender.lose("rejected");
      this.#accept(history, taken, [], undefined);
    }
  }

  /** Return how many steps go next, those of them that are still wanted, and any request. */
  #next(history: History): [number, Step[], string | undefined] {
    let [taken, size] = [0, 0];
    for (const step of history.queue) {
      if (taken === MAX_STEPS || size > REQUEST_BYTES) break;
      if (taken && step.call.decision.state === "waiting") break;
      [taken, size] = [taken + 1, size + step.call.content.length];
    }
    const sent = history.queue.slice(0, taken).filter((step) => !step.isDropped);
    // A server without rules is shown nothing, as the settings may keep content from it.
    if (!sent.length || this.sender.rules === undefined) return [taken, sent, undefined];
    const head = JSON.stringify({ service: this.service, run: history.packed }).slice(0, -1);
    const steps = sent.map((step) => withCall(step.fields, step.call));
    return [taken, sent, `${head},"steps":[${steps.join(",")}]}`];
  }

  #accept(history: History, taken: number, sent: Step[], answer: Answer | undefined): void {
    if (answer) {
      const isWhole = Array.isArray(answer.rulings) && answer.rulings.length === sent.length;
      if (!isWhole || typeof answer.run !== "string") throw this.sender.server.notOurs();
      this.sender.learn(answer.rules);
      history.packed = answer.run;
    }
    for (const [index, step] of sent.entries()) step.ruling = answer ? answer.rulings[index] : {};
    for (const step of history.queue.splice(0, taken).filter((one) => one.isDue)) {
      [this.#count, this.#bytes] = [this.#count - 1, this.#bytes - step.call.content.length];
    }
    if (!history.queue.some((step) => step.isDue)) this.#due.delete(history);
  }
}
