/**
 * Gets records to a server, one batch at a time.
 *
 * Callers that wait share a round trip. What nobody waits for is sent in the background, which
 * never keeps the process alive.
 */

import {
  clearTimeout,
  now,
  setImmediate,
  setTimeout,
  type Timer,
  waitFor,
  wallUs,
} from "../clock.js";
import { messageOf, report } from "../errors.js";
import type { Settings } from "../settings.js";
import { Refused, Server, Unavailable } from "./client.js";
import { Failures, limits, Outages } from "./outages.js";
import { type Entry, gap, MAX_EVENTS, Outbox, type Receipt, type Ref } from "./outbox.js";
import { ProcessRecords } from "./process-records.js";

const PATH = "/v1/events";
const [DELAY, SLOWEST_BYTES_A_MS] = [100, 1000];
const [BACKLOG_BYTES, IN_TRANSIT_BYTES, IN_TRANSIT_RECORDS] = [64 << 20, 1 << 30, 10_000];

export class Sender {
  readonly server: Server;
  readonly outages = new Outages();
  readonly outbox: Outbox;
  readonly process: ProcessRecords;
  /** Whether the server has said which rules it has, or that it has none. */
  hasAnswered = false;
  /** The request for the server's rules, while one is on its way. No batch goes meanwhile. */
  asking: Promise<void> | undefined;
  /** Counts what has yet to become records, which a kill would lose. */
  countHeld = () => 0;
  readonly #failures: Failures;
  #digest: string | undefined;
  #isSending = false;
  #waiters = 0;
  #timer: Timer | undefined;
  #dueAt = Infinity;
  #attempt = Promise.withResolvers<void>();

  constructor(private readonly settings: Settings) {
    this.server = new Server(settings.server, settings.token);
    this.outbox = new Outbox(settings.service);
    this.process = new ProcessRecords(settings);
    this.#failures = new Failures(`the records of ${JSON.stringify(settings.service)}`);
  }

  /** The digest of the server's rules. One that refuses this sender says only that it has some. */
  get rules(): string | undefined {
    return this.#digest ?? (this.server.isGuarded ? "unknown" : undefined);
  }

  /** Whether a call must not run until its decision is stored. */
  get isStrict(): boolean {
    return this.settings.strict || this.rules !== undefined;
  }

  get problem(): string {
    return this.#failures.problem?.message ?? `${this.server.url} has not answered yet`;
  }

  /** Take note of the rules that an answer names. */
  learn(digest: unknown): void {
    this.#digest = typeof digest === "string" ? digest : undefined;
    [this.hasAnswered, this.server.isGuarded] = [true, this.#digest !== undefined];
    if (this.process.useRules(this.#digest)) this.start();
  }

  /** Find out whether there are rules. This counts as the agent's one wait in an outage. */
  ask(): Promise<void> {
    this.asking ??= this.#ask();
    return this.asking;
  }

  async #ask(): Promise<void> {
    const [began, beganUs] = [now(), wallUs()];
    const probe = { service: this.settings.service, sender: "0".repeat(16), first: 0 };
    try {
      this.#note(await this.server.post(PATH, JSON.stringify(probe), limits.patience), beganUs);
      this.outages.answered(began, this.outbox.entries.length > MAX_EVENTS);
      this.#failures.clear();
    } catch (error) {
      this.outages.failed(began, error);
      if (now() - began >= limits.patience * 0.9) this.outages.noteWait();
    }
    this.asking = undefined;
    this.#schedule();
  }

  #note(receipt: Receipt, sentUs: number): void {
    if (!Array.isArray(receipt.stored)) throw this.server.notOurs();
    this.learn(receipt.rules);
    if (Number.isSafeInteger(receipt.time_us)) this.outages.noteClock(receipt.time_us ?? 0, sentUs);
  }

  /** Queue this process's start, unless the server has or will get one that holds. */
  start(): void {
    const start = this.process.startIfDue();
    if (!start) return;
    this.outbox.add(start);
    this.#schedule();
  }

  /** Queue this process's stop. A later record is preceded by a new start. */
  stop(isExit: boolean): void {
    const stop = this.process.stop(isExit);
    if (!stop) return;
    this.outbox.addGap();
    this.outbox.add(stop);
  }

  /** Queue a record, to go with the next that anyone waits for, or else in a moment. */
  write(entry: Entry): Ref {
    const { outbox } = this;
    if (this.#isFull(entry)) {
      if (!outbox.dropped) report("is losing records: its buffer is full");
      outbox.dropped += entry.fields.event === "gap" ? Number(entry.fields.count) : 1;
      outbox.losses++;
      entry.ref.state = "lost";
      return entry.ref;
    }
    this.start();
    outbox.addGap();
    outbox.add(entry);
    this.#schedule();
    return entry.ref;
  }

  /** Record that something was not recorded. */
  lose(reason: "value" | "overflow" | "rejected" | "fault", count = 1): void {
    this.outbox.losses++;
    this.write(gap(reason, count));
  }

  #isFull(entry: Entry): boolean {
    const [count, size] = [this.outbox.entries.length, this.outbox.size + entry.size];
    const capacity = this.settings.bufferRecords;
    if (!count) return false;
    if (this.#failures.isLasting) return count >= capacity || size > BACKLOG_BYTES;
    return count >= Math.max(capacity, IN_TRANSIT_RECORDS) || size > IN_TRANSIT_BYTES;
  }

  /** Wait for a record, unless the agent has had its wait in this outage. */
  async waitOnce(ref: Ref): Promise<void> {
    const { outages } = this;
    if (outages.failsFast && outages.hasWaited) void this.ask(); // it may be back, with rules
    if (this.asking) await waitFor(this.asking, Infinity);
    if (outages.hasWaited || this.#failures.isRefusal) return;
    ref.awaitedUntil = now() + limits.patience;
    await this.deliver(ref, ref.awaitedUntil);
    if (ref.state === "waiting" && !this.#failures.isRefusal) outages.noteWait();
  }

  /** Wait until a record has left the outbox, a deadline has come, or there is no hope. */
  async deliver(ref: Ref, deadline: number): Promise<void> {
    const [failures, earlier] = [this.#failures, this.#failures.problem];
    const isHopeless = () =>
      failures.notBefore >= deadline || (failures.isRefusal && failures.problem !== earlier);
    if (failures.isRefusal) failures.notBefore = 0; // the answer costs one round trip
    this.#waiters++;
    while (ref.state === "waiting" && now() < deadline && !isHopeless()) {
      this.#schedule();
      await waitFor(this.#attempt.promise, deadline);
    }
    this.#waiters--;
  }

  /** Wait for all records so far, as long as the server makes progress. Returns whether it has them. */
  async flush(patience: number): Promise<boolean> {
    this.outbox.addGap();
    const last = this.outbox.entries.at(-1)?.ref;
    while (last?.state === "waiting") {
      const oldest = this.outbox.entries[0];
      await this.deliver(last, this.outages.deadline(patience));
      if (this.outbox.entries[0] === oldest) return false;
    }
    return true;
  }

  /** Send all that waits while the thread is blocked. It is for the exit. */
  flushNow(deadline: number): void {
    this.outbox.addGap();
    for (let failed = 0; this.outbox.entries.length && failed < 2; ) {
      const left = deadline - Date.now();
      if (left <= 0) return;
      const [began, beganUs] = [now(), wallUs()];
      try {
        this.#accept(this.server.postNow(PATH, this.#batch(), left), began, beganUs);
      } catch (error) {
        failed += this.#fail(error, began) ? 1 : 0;
      }
    }
  }

  /** Stop sending in the background, until the next record. */
  pause(): void {
    clearTimeout(this.#timer);
    this.#dueAt = Infinity;
    this.server.disconnect();
  }

  #schedule(): void {
    if (this.#isSending || this.asking) return;
    const [failures, time] = [this.#failures, now()];
    let dueAt = this.#waiters ? failures.notBefore : Math.max(failures.retryAt, time + DELAY);
    if (!this.outbox.entries.length) {
      if (!this.outbox.isStarted) return;
      dueAt = Math.max(failures.retryAt, time + (failures.problem ? DELAY : limits.heartbeat));
    }
    if (dueAt >= this.#dueAt) return;
    clearTimeout(this.#timer);
    this.#dueAt = dueAt;
    if (dueAt > time) {
      this.#timer = setTimeout(() => this.#send(), dueAt - time).unref();
    } else {
      this.#isSending = true;
      setImmediate(() => this.#send()); // so that calls which start together share the batch
    }
  }

  #batch(): string {
    return this.outbox.batch(this.outages.skewUs, this.isStrict, this.countHeld());
  }

  async #send(): Promise<void> {
    this.#dueAt = Infinity;
    this.#isSending = !this.asking;
    if (this.asking) return;
    const [began, beganUs] = [now(), wallUs()];
    const timeout = limits.attempt + this.outbox.size / SLOWEST_BYTES_A_MS;
    this.outages.trying(timeout);
    try {
      this.#accept(await this.server.post(PATH, this.#batch(), timeout), began, beganUs);
    } catch (error) {
      this.#fail(error, began);
    }
    const attempt = this.#attempt;
    [this.#isSending, this.#attempt] = [false, Promise.withResolvers()];
    attempt.resolve();
    // Those who waited go first, so that what nobody waits for any more is not hurried.
    setImmediate(() => this.#schedule());
  }

  #accept(receipt: Receipt, began: number, beganUs: number): void {
    const { outbox } = this;
    this.#note(receipt, beganUs);
    if (!outbox.acknowledge(receipt)) {
      throw new Unavailable(`${this.server.url} gave a receipt for other events`);
    }
    this.#failures.clear();
    this.outages.answered(began, outbox.entries.length > MAX_EVENTS);
    if (outbox.isStarted && this.process.renew(receipt.needs_start === true)) this.start();
    if (!outbox.entries.length) outbox.addGap();
  }

  /** Note a failed attempt. Returns false if a smaller batch can be tried at once. */
  #fail(error: unknown, began: number): boolean {
    if (error instanceof Refused && error.status === 413 && this.outbox.shrink()) return false;
    this.outages.failed(began, error);
    this.#failures.add(error instanceof Error ? error : new Error(messageOf(error)));
    return true;
  }
}
