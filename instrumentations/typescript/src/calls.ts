/** Records a tool call: its decision before the body runs, its admission, and its one outcome. */

import { unlessAborted } from "./clock.js";
import { Copy, type Encoded } from "./contents.js";
import { GuardrailViolation, messageOf } from "./errors.js";
import { clearText } from "./ids.js";
import { Judgement } from "./judgement.js";
import { readEnding, thrown } from "./outcomes.js";
import { OpenRun } from "./runs.js";
import type { Runtime } from "./runtime.js";
import { currentScope, enter, nextOrder, type Whose, whoseHere } from "./scope.js";
import { limits } from "./sending/outages.js";
import { Entry, type Ref } from "./sending/outbox.js";
import { activeTraceId, noteCall, noteCallEnd, toldBySpans } from "./spans/seen.js";
import type { Call, CallOptions, Ending } from "./types.js";
import { isSame } from "./values/json.js";
import { isA } from "./values/snapshot.js";

const REFUSED_INSIDE = "This tool started, and then failed: a call that it made was not permitted.";

type Identifier = "agent" | "tool" | "call_id" | "trace_id" | "server";

export class OpenCall implements Call {
  readonly order = nextOrder();
  readonly scope: OpenRun | undefined;
  readonly whose: Whose;
  /** What each of its records says of it. */
  readonly fields: Partial<Record<Identifier, string>>;
  readonly ref: Ref;
  /** The arguments that were last recorded. */
  input: Copy | undefined;
  /** The files that those arguments were found to lead to. */
  paths: Copy | undefined;
  refusal: GuardrailViolation | undefined;
  hasEnded = false;
  /** A `step` has taken this call for its own, so that another is a new call. */
  hasStep = false;
  /** The latest record that must be stored before the body runs. */
  #newest: Ref;
  #isWhole = true;
  #judgement: Judgement | undefined;
  #outcome: Ref | undefined;
  readonly #signal: AbortSignal | undefined;

  constructor(
    readonly runtime: Runtime,
    options: CallOptions,
    capture: "before" | "after",
  ) {
    const { run, call } = currentScope();
    const scope = options.run instanceof OpenRun ? options.run : run;
    const around = call && call.scope === scope ? call : scope;
    const tool = clearText(options.tool);
    const told = toldBySpans(tool);
    const callId = clearText(options.callId ?? told.callId);
    this.scope = scope;
    this.whose = whoseHere(around);
    this.#signal = options.signal;
    this.fields = {
      agent: clearText(options.agent) ?? scope?.agent ?? clearText(told.agent),
      tool,
      call_id: callId,
      trace_id: around?.traceId ?? activeTraceId(),
      server: clearText(options.server),
    };
    this.input = Copy.of(options.arguments);
    this.paths = Copy.of(options.paths);
    const request = scope?.requestOf(callId);
    const reasoning = Copy.of(options.reasoning || request?.reasoning);
    const encoded = this.#encode({ arguments: this.input, paths: this.paths, reasoning });
    const { recordContent } = runtime.settings;
    const isAltered = [...encoded.redacted, ...encoded.unrecorded].includes("arguments");
    const decision = {
      event: "pre_tool_use",
      ...this.fields,
      capture,
      arguments_bound: recordContent && this.input !== undefined && !isAltered,
      tier: recordContent && reasoning ? "partial" : "minimal",
      model_call: options.modelCall ?? request?.modelCall,
      process: scope ? undefined : runtime.sender.process.id,
    };
    const links = { parent: around?.ref, inputs: scope?.inputs() };
    this.ref = this.#newest = runtime.sender.write(new Entry(decision, encoded.text, links));
    scope?.openCalls.add(this);
    scope?.unseen.take(callId, tool);
    noteCall(this);
  }

  get traceId(): string | undefined {
    return this.fields.trace_id;
  }

  #encode(content: Record<string, Copy | undefined>): Encoded {
    const encoded = this.runtime.encode({ ...this.whose, ...content });
    this.#isWhole &&= !encoded.unrecorded.length && !this.input?.problem;
    return encoded;
  }

  #judged(): Judgement {
    this.#judgement ??= new Judgement(this);
    return this.#judgement;
  }

  /** Have the server's rules count a call that they could not stop. */
  observe(): void {
    if (this.runtime.verdicts.mayHaveRules && !this.#judgement) this.#judged().observe();
  }

  /**
   * Wait until the body may run with the arguments that `read` gives, or refuse the call.
   *
   * They are read again after the wait, since the program may have changed them meanwhile.
   */
  async admit(read: () => unknown, isAgain = false): Promise<void> {
    let reason: string | undefined;
    try {
      if (isAgain && !this.#noteArguments(read())) return;
      reason = await this.#obstacle(isAgain);
      if (!reason && this.#noteArguments(read())) {
        if (this.runtime.sender.rules) reason = "its arguments changed while it was being judged";
        else reason = await this.#obstacle(true);
      }
    } catch (error) {
      this.runtime.sender.lose("fault");
      if (this.runtime.sender.isStrict) reason = `the guard failed: ${messageOf(error)}`;
    }
    if (!reason) return;
    this.refusal = new GuardrailViolation(`${this.fields.tool} was not run: ${reason}`);
    const error = { type: this.refusal.name, message: this.refusal.reason };
    this.end({ error, outcome: this.#signal?.aborted ? "cancelled" : "denied" });
  }

  /** Record the arguments that the body will get, if they are new. Returns whether they are. */
  #noteArguments(given: unknown): boolean {
    const input = Copy.of(given);
    if (isSame(input?.tree, this.input?.tree)) return false;
    [this.input, this.paths] = [input, undefined];
    if (this.runtime.settings.recordContent) {
      const { text } = this.#encode({ arguments: input });
      const entry = new Entry({ event: "tool_arguments", ...this.fields }, text, {
        decision: this.ref,
      });
      this.#newest = this.runtime.sender.write(entry);
    }
    return true;
  }

  async #obstacle(differs: boolean): Promise<string | undefined> {
    const [{ sender }, newest] = [this.runtime, this.#newest];
    if (!sender.isStrict && newest.state === "waiting") await sender.waitOnce(newest);
    if (!sender.isStrict) {
      this.ref.overdue ||= this.ref.state === "waiting";
      this.observe();
      return undefined;
    }
    // Soon after an abort the wait ends. A server that is well has answered by then.
    const wait = this.#permission(newest, differs);
    return unlessAborted(wait, this.#signal, limits.patience, "it was cancelled while it waited");
  }

  async #permission(newest: Ref, differs: boolean): Promise<string | undefined> {
    const { sender } = this.runtime;
    await sender.deliver(newest, sender.outages.deadline(limits.strict));
    if (this.hasEnded) return "it has ended";
    if (newest.state === "waiting") return `its records could not be made safe: ${sender.problem}`;
    const isLost = newest.state === "lost" || this.ref.state === "lost";
    if (isLost || !this.#isWhole) return "it could not be recorded whole";
    const reason = sender.rules && (await this.#judged().judge(differs, this.#signal));
    return reason || (this.hasEnded ? "it has ended" : undefined);
  }

  within<T>(fn: () => T): T {
    return enter({ run: this.scope, call: this }, fn);
  }

  async run<T>(fn: () => T): Promise<Awaited<T>> {
    if (this.refusal) throw this.refusal;
    try {
      const result = await this.within(fn);
      this.end({ result });
      return result;
    } catch (error) {
      // Its model will read the message, which must be true of this call.
      if (isA(error, GuardrailViolation) && error !== this.refusal) {
        Reflect.set(error as Error, "message", REFUSED_INSIDE);
      }
      this.end(thrown(error));
      throw error;
    } finally {
      const { settings, verdicts, sender } = this.runtime;
      const isOwed = sender.rules !== undefined && verdicts.hasDue;
      if (this.#outcome && (settings.sync || isOwed)) await this.runtime.waitFor(this.#outcome);
    }
  }

  end(ending: Ending): void {
    if (this.hasEnded) return;
    const { runtime, scope } = this;
    this.hasEnded = true;
    scope?.openCalls.delete(this);
    noteCallEnd(this);
    runtime.harmless(() => {
      const [outcome, ended] = readEnding(ending, "call");
      // A framework that did not wait for the admission has run the tool already.
      this.ref.overdue ||= outcome === "ok" && this.ref.state === "waiting";
      const { text } = runtime.encode({ ...this.whose, ...ended });
      const fields = { event: "post_tool_use", ...this.fields, outcome };
      this.#outcome = runtime.sender.write(new Entry(fields, text, { decision: this.ref }));
      scope?.noteResult(this.#outcome);
      this.#judgement?.end(outcome, ended, !this.refusal && outcome !== "denied");
    });
    this.input = undefined;
  }
}

/** A second sight of a call that is recorded already. Whoever saw it first ends it. */
export class SameCall implements Call {
  constructor(private readonly call: OpenCall) {}

  get refusal(): Error | undefined {
    return this.call.refusal;
  }

  within<T>(fn: () => T): T {
    return this.call.within(fn);
  }

  async run<T>(fn: () => T): Promise<Awaited<T>> {
    if (this.refusal) throw this.refusal;
    return await this.within(fn);
  }

  end(): void {}
}
