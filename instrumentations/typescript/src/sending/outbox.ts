/** The records that wait for a server, and the numbered batch of them that is on its way. */

import { now, wallUs } from "../clock.js";
import { report } from "../errors.js";
import { randomId } from "../ids.js";
import { limits } from "./outages.js";

export const MAX_EVENTS = 1000;
/** Only a single event makes a larger batch, so that a backlog passes a proxy's usual limit. */
const BATCH_BYTES = 512 << 10;
/** A record that has waited longer is given its own time. */
const PROMPT_US = 5000;

/** A record's public fields, by their names in the API's `SentEvent`. */
export type Fields = {
  event: string;
  [name: string]: string | number | boolean | string[] | undefined;
};

/** Where a record is. It outlives its entry, for later records to link to. */
export class Ref {
  state: "waiting" | "stored" | "lost" = "waiting";
  /** Is missing if the server no longer knows where it stored the record. */
  origin: string | undefined;
  seq = 0;
  /** The tool had to run before this decision could be stored. */
  overdue = false;
  /** Until when its tool waits for this decision. */
  awaitedUntil = now() + limits.patience;
}

export interface Links {
  decision?: Ref;
  parent?: Ref;
  /** An agent's opening record, and then the results that it could have seen. */
  inputs?: Ref[];
}

export class Entry {
  readonly ref = new Ref();
  readonly timeUs = wallUs();
  size: number;
  wasSent = false;

  constructor(
    public fields: Fields,
    public payload = "{}",
    public links: Links = {},
  ) {
    this.size = Buffer.byteLength(payload) + 400;
  }
}

export interface Receipt {
  stored: [origin: string | null, seq: number, count: number][];
  needs_start?: boolean;
  rules?: string;
  rejected?: Record<string, string>;
  time_us?: number;
}

export const gap = (reason: string, count: number) => new Entry({ event: "gap", reason, count });

export class Outbox {
  readonly entries: Entry[] = [];
  size = 0;
  /** How many records found no room, and have no gap yet. */
  dropped = 0;
  /** How many records were dropped, refused or replaced so far. */
  losses = 0;
  /** Whether the server has a start of this sender, and no stop. */
  isStarted = false;
  #sender = randomId(8);
  #first = 0;
  #origin: string | undefined;
  /** How many of the entries are in the unanswered batch. */
  #numbered = 0;
  #room = BATCH_BYTES;

  constructor(private readonly service: string) {}

  add(entry: Entry): void {
    this.entries.push(entry);
    this.size += entry.size;
  }

  /** Add a gap for the records that were dropped. */
  addGap(): void {
    if (this.dropped) this.add(gap("overflow", this.dropped));
    this.dropped = 0;
  }

  /** Return the JSON of the unanswered batch, or else of the next, which may be empty. */
  batch(skewUs: number, strict: boolean, held: number): string {
    const retry = this.#numbered > 0;
    this.#numbered ||= this.#count();
    const [time, timeUs, places] = [now(), wallUs(), new Map<Ref, number>()];
    let patience = limits.patience;
    const events = this.entries.slice(0, this.#numbered).map((entry, index) => {
      const { fields, ref } = entry;
      const event = { ...fields, ...this.#link(entry.links, places) } as Fields;
      const isLate = ref.overdue || (fields.event === "stop" && time > ref.awaitedUntil);
      if (fields.capture === "before" && isLate) event.capture = "after";
      if (event.capture === "before") patience = Math.min(patience, ref.awaitedUntil - time);
      const prompt = event.capture === "before" ? limits.patience * 1000 : PROMPT_US;
      if (isLate || timeUs - entry.timeUs > prompt) event.span_time_us = entry.timeUs + skewUs;
      if (typeof fields.since_us === "number") event.since_us = fields.since_us + skewUs;
      places.set(ref, -1 - index);
      entry.wasSent = true;
      // The server's parser refuses the escape of half a surrogate pair.
      if (entry.payload.includes("\\ud")) {
        return JSON.stringify({ ...event, payload_text: entry.payload });
      }
      return `${JSON.stringify(event).slice(0, -1)},"payload":${entry.payload}}`;
    });
    const head = JSON.stringify({
      service: this.service,
      sender: this.#sender,
      first: this.#first,
      origin: this.#origin,
      retry,
      strict,
      waiting: this.entries.length - events.length + this.dropped + held,
      time_us: timeUs + skewUs,
      deadline_us: timeUs + skewUs + Math.floor(patience * 1000),
    });
    return `${head.slice(0, -1)},"events":[${events.join(",")}]}`;
  }

  #count(): number {
    let [count, room] = [0, this.#room];
    for (const { size, fields } of this.entries) {
      if (count && (size > room || count === MAX_EVENTS)) break;
      [count, room] = [count + 1, room - size];
      if (fields.event === "process_stop") break; // a sender's last
    }
    return count;
  }

  #link({ decision, parent, inputs }: Links, places: Map<Ref, number>) {
    const here = (ref?: Ref) =>
      ref && (ref.origin && ref.origin === this.#origin ? ref.seq : places.get(ref));
    const isElsewhere = decision?.origin && decision.origin !== this.#origin;
    const seen = inputs?.map(here);
    return {
      decision: isElsewhere ? decision.seq : here(decision),
      decision_origin: isElsewhere ? decision.origin : undefined,
      parent: here(parent),
      inputs: seen?.[0] === undefined ? undefined : seen.filter((one) => one !== undefined),
    };
  }

  /** Make less of a batch that was refused for its size. False if there can be no less. */
  shrink(): boolean {
    const [entry, ...others] = this.entries.slice(0, this.#numbered);
    if (entry && others.length) {
      this.#room = others.reduce((sum, one) => sum + one.size, entry.size) / 2;
    } else if (entry && entry.size > 4096) {
      const replacement = gap("value", 1);
      this.entries[0] = replacement;
      this.size += replacement.size - entry.size;
      this.#lose(entry, "a proxy or the server found it too large");
    } else {
      return false;
    }
    this.#numbered = 0;
    return true;
  }

  #lose(entry: Entry, why: string): void {
    entry.ref.state = "lost";
    this.losses++;
    report(`lost a record of ${JSON.stringify(this.service)}: ${why}`);
  }

  /** Take the batch for stored. False if the receipt is not one for this batch. */
  acknowledge({ stored, rejected }: Receipt): boolean {
    const isRun = (run: unknown) => Array.isArray(run) && Number.isInteger(run[2]) && run[2] >= 0;
    if (!stored.every(isRun)) return false;
    if (stored.reduce((sum, run) => sum + run[2], 0) !== this.#numbered) return false;
    const places = stored.flatMap(([origin, seq, length]) =>
      Array.from({ length }, (_, n) => ({ origin: origin ?? undefined, seq: seq + n })),
    );
    this.#first += this.#numbered;
    for (const [index, entry] of this.entries.splice(0, this.#numbered).entries()) {
      const why = rejected?.[index];
      if (why === undefined) Object.assign(entry.ref, places[index], { state: "stored" });
      else this.#lose(entry, `the server rejected it (${JSON.stringify(why)})`);
      this.#origin = places[index]?.origin ?? this.#origin;
      this.size -= entry.size;
      if (entry.fields.event === "process_start") this.isStarted = true;
      if (entry.fields.event === "process_stop") {
        [this.#sender, this.#first, this.isStarted] = [randomId(8), 0, false];
      }
    }
    this.#numbered = 0;
    return true;
  }

  countUnsent(): number {
    const count = ({ fields }: Entry) => (fields.event === "gap" ? Number(fields.count) : 1);
    return this.entries.reduce((sum, entry) => sum + count(entry), this.dropped);
  }
}
