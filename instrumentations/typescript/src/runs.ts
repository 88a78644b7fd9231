/** Turns the start, the model calls, the handoffs and the end of an agent into records. */

import type { OpenCall } from "./calls.js";
import { Copy, copyError } from "./contents.js";
import { clearText, randomId } from "./ids.js";
import { callsIn, reasonIn, Transcript } from "./messages.js";
import { readEnding } from "./outcomes.js";
import type { Runtime } from "./runtime.js";
import { currentScope, enter, nextOrder, type Whose, whoseHere } from "./scope.js";
import { Entry, type Fields, Ref } from "./sending/outbox.js";
import { activeTraceId, noteRun } from "./spans/seen.js";
import type { Ending, ModelCall, Run, RunOptions } from "./types.js";
import { Unseen } from "./unseen.js";
import { History } from "./verdicts.js";

/** A decision names this many of its agent's latest results. */
const MAX_INPUTS = 16;
const MAX_REQUESTS = 4096;

/** The model call that asked for a tool call, and its reason. */
interface Request {
  modelCall: string;
  reasoning: string | undefined;
}

export class OpenRun implements Run {
  readonly order = nextOrder();
  readonly whose: Whose;
  readonly traceId: string;
  /** Whether an adapter records it, and with it its model calls. */
  readonly isHooked: boolean;
  readonly depth: number;
  readonly parent: OpenRun | undefined;
  readonly openCalls = new Set<OpenCall>();
  readonly unseen: Unseen;
  /** The agent that makes calls now, which a handoff changes. */
  agent: string | undefined;
  ref = new Ref();
  hasEnded = false;
  readonly #name: string | undefined;
  readonly #results: Ref[] = [];
  readonly #requests = new Map<string, Request>();
  readonly #leaveSpan: () => void;
  #transcript: Transcript | undefined;
  #history: History | undefined;
  #ending: Promise<void> | undefined;

  constructor(
    readonly runtime: Runtime,
    options: RunOptions,
  ) {
    const { run, call } = currentScope();
    const parent =
      options.parent instanceof OpenRun ? options.parent : run?.hasEnded ? undefined : run;
    const around = call && !call.hasEnded && call.scope === parent ? call : parent;
    this.parent = parent;
    this.unseen = parent?.unseen ?? new Unseen();
    this.depth = (parent?.depth ?? 0) + 1;
    this.whose = whoseHere(around);
    this.traceId = around?.traceId ?? activeTraceId() ?? randomId(16);
    this.isHooked = options.framework !== undefined;
    this.agent = this.#name = clearText(options.agent);
    this.#leaveSpan = noteRun(this);
    runtime.harmless(() => {
      const { sender } = runtime;
      if (options.framework) sender.process.noteFramework(options.framework);
      const fields = parent
        ? this.#about("subagent_start")
        : { ...this.#about("user_prompt_submit"), process: sender.process.id };
      const { text } = runtime.encode({ ...this.whose, prompt: Copy.of(options.prompt) });
      this.ref = sender.write(new Entry(fields, text, { parent: around?.ref }));
    });
  }

  #about(event: string, agent = this.agent): Fields {
    return { event, agent, trace_id: this.traceId };
  }

  /** Return what the server's rules know of the outermost run. An agent counts once it is asked. */
  history(): History {
    if (!this.#history) {
      this.#history = this.parent?.history() ?? new History();
      this.#history.agents++;
    }
    return this.#history;
  }

  inputs(): Ref[] {
    return [this.ref, ...this.#results];
  }

  noteResult(outcome: Ref): void {
    if (this.#results.push(outcome) > MAX_INPUTS) this.#results.shift();
  }

  requestOf(callId: string | undefined): Request | undefined {
    return callId === undefined ? undefined : this.#requests.get(callId);
  }

  within<T>(fn: () => T): T {
    const { call } = currentScope();
    return enter({ run: this, call: call?.scope === this ? call : undefined }, fn);
  }

  /** `asker` is the agent inside this run whose model it was. */
  modelCall(call: ModelCall, asker: OpenRun = this): void {
    const { runtime } = this;
    runtime.harmless(() => {
      const { settings, sender } = runtime;
      const [id, output] = [call.id ?? randomId(8), Copy.of(call.output)];
      const request = { modelCall: id, reasoning: reasonIn(output?.tree) };
      for (const callId of call.callIds ?? []) this.#requests.set(clearText(callId) ?? "", request);
      for (const oldest of this.#requests.keys()) {
        if (this.#requests.size <= MAX_REQUESTS) break;
        this.#requests.delete(oldest);
      }
      this.unseen.ask(asker, callsIn(output?.tree));
      // Frameworks quote results in messages of every role, so none is safe without outputs.
      const keepsMessages =
        settings.recordContent && settings.recordOutput && settings.recordMessages;
      this.#transcript = Transcript.toUse(this.#transcript, sender.outbox.losses);
      const { text } = runtime.encode({
        ...this.whose,
        response_id: Copy.of(call.responseId || undefined),
        finish_reason: Copy.of(call.finishReason || undefined),
        usage: Copy.of(counted(call.usage)),
        error: copyError(call.error),
        ...(keepsMessages && this.#transcript.add(id, call, output)),
      });
      const fields = {
        ...this.#about("model_call"),
        outcome: readEnding({ error: call.error }, "call")[0],
        model: clearText(call.model),
        provider: clearText(call.provider),
        model_call: id,
      };
      sender.write(new Entry(fields, text, { parent: this.ref }));
    });
  }

  handoff(to: string): void {
    const { runtime } = this;
    runtime.harmless(() => {
      const [from, target, salt] = [this.agent, clearText(to), randomId(16)];
      const { text } = runtime.encode({ ...this.whose, from: Copy.of(from), to: Copy.of(target) });
      // With one salt and one payload, the two sides have the same commitment.
      const sent = { ...this.#about("handoff_sent"), counterparty: target, salt };
      this.agent = target;
      const received = { ...this.#about("handoff_received"), counterparty: from, salt };
      for (const side of [sent, received])
        runtime.sender.write(new Entry(side, text, { parent: this.ref }));
      this.history().agents++;
    });
  }

  end(ending: Ending = {}): Promise<void> {
    this.#ending ??= this.#end(ending);
    return this.#ending;
  }

  async #end(ending: Ending): Promise<void> {
    const { runtime, parent } = this;
    let stop: Ref | undefined;
    this.hasEnded = true;
    this.#leaveSpan();
    runtime.harmless(() => {
      const [outcome, ended] = readEnding(ending, "run");
      const fields = parent
        ? this.#about("subagent_stop", this.#name)
        : { ...this.#about("stop", this.#name), capture: "before", tier: "minimal" };
      const links = { parent: this.ref, inputs: parent ? undefined : this.inputs() };
      const [unseen, unseen_calls] = this.unseen.list(this);
      const { text } = runtime.encode({ ...this.whose, ...ended, unseen_calls });
      stop = runtime.sender.write(new Entry({ ...fields, outcome, unseen }, text, links));
    });
    this.#transcript = undefined;
    if (stop && (!parent || runtime.settings.sync)) await runtime.waitFor(stop);
  }
}

/** Keep the counts that are known. A zero is what frameworks give for one that is not. */
function counted(usage: ModelCall["usage"] = {}): object | undefined {
  const known = Object.entries(usage).filter(
    ([, count]) => Number.isInteger(count) && Number(count) > 0,
  );
  if (usage.input_tokens && usage.output_tokens === 0) known.push(["output_tokens", 0]);
  return known.length ? Object.fromEntries(known) : undefined;
}
