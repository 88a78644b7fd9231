/** Records the calls of a runner's models, and the tools that their provider runs. */

import { recordCall } from "../../recording.js";
import { definition, reasonIn } from "../messages.js";
import { type Foreign, patch, safely, stepping } from "../patching.js";
import { asMessages, hostedEnding, idOf, isCall, isResult, requestOf } from "./items.js";
import { currentWorkflow, outsideWorkflow, type Workflow } from "./workflow.js";

const MADE_UP_ID = "FAKE_ID";
const names = new WeakMap<object, string>();

export function watchProvider(provider: Foreign): void {
  patch(provider, "getModel", (get, _, name, ...more) => {
    const watch = (model: Foreign) => {
      safely(() => watchModel(model, name));
      return model;
    };
    const found = get(name, ...more);
    return found instanceof Promise ? found.then(watch) : watch(found);
  });
}

export function watchModel(model: Foreign, name?: string): void {
  if (typeof model !== "object" || model === null) return;
  if (name) names.set(model, name);

  patch(model, "getResponse", async (ask, _, request, ...more) => {
    const turn = begin(model, request);
    if (!turn) return ask(request, ...more);
    try {
      const response = await outsideWorkflow(() => ask(turn.request, ...more));
      turn.end(response);
      return response;
    } catch (error) {
      turn.end(undefined, error);
      throw error;
    }
  });

  patch(model, "getStreamedResponse", (ask, _, request, ...more) => {
    const turn = begin(model, request);
    return turn ? followStream(turn, () => ask(turn.request, ...more)) : ask(request, ...more);
  });
}

function begin(model: Foreign, request: Foreign): Turn | undefined {
  const workflow = currentWorkflow();
  return workflow && safely(() => new Turn(workflow, model, request));
}

async function* followStream(
  turn: Turn,
  ask: () => AsyncIterable<Foreign>,
): AsyncIterable<unknown> {
  try {
    for await (const event of stepping(outsideWorkflow(ask), outsideWorkflow)) {
      if (event?.type === "model") turn.readChunk(event.event);
      if (event?.type === "response_done") turn.end(event.response);
      yield event;
    }
  } catch (error) {
    turn.end(undefined, error);
    throw error;
  } finally {
    turn.end();
  }
}

/** One request to a model. */
class Turn {
  readonly request: Foreign;
  #model: string | undefined;
  /** The `reasoning_content` of chat completions, for which the SDK makes no item. */
  #thinking = "";
  #ended = false;

  constructor(
    readonly workflow: Workflow,
    model: Foreign,
    request: Foreign,
  ) {
    this.#model = [model._model, model.model, names.get(model)].find((n) => typeof n === "string");
    this.request = withRefusals(request, workflow.refusals);
    if (Array.isArray(request.input)) workflow.recordUnstarted(request.input);
    workflow.asked.clear();
    workflow.offered = new Set(request.tools?.flatMap((one: Foreign) => [one.name, one.type]));
  }

  readChunk(chunk: Foreign): void {
    this.#model = chunk?.model ?? this.#model;
    this.#thinking += chunk?.choices?.[0]?.delta?.reasoning_content ?? "";
  }

  /** Without a response or an error, the reader has dropped the stream. */
  end(response?: Foreign, error?: unknown): void {
    if (this.#ended) return;
    this.#ended = true;
    safely(() => this.#record(response, error));
  }

  #record(response: Foreign, error: unknown): void {
    const { workflow, request } = this;
    const items: Foreign[] = response?.output ?? [];
    const [output, about] = [asMessages(items), response?.providerData];
    const id = response?.responseId ?? response?.id;
    const isCancelled = !response && (error === undefined || request.signal?.aborted);
    workflow.agent.modelCall({
      model: about?.model ?? this.#model,
      usage: response?.usage && {
        input_tokens: response.usage.inputTokens,
        output_tokens: response.usage.outputTokens,
      },
      finishReason: about?.choices?.[0]?.finish_reason ?? about?.incomplete_details?.reason,
      responseId: id === MADE_UP_ID ? undefined : id,
      system: request.systemInstructions || undefined,
      tools: [...(request.tools ?? []), ...(request.handoffs ?? [])].map(definition),
      messages: asMessages(request.input),
      output,
      callIds: items.filter(isCall).map(idOf),
      error: isCancelled ? new DOMException("The request was cancelled.", "AbortError") : error,
    });
    const thinking = about?.choices?.[0]?.message?.reasoning_content || this.#thinking;
    const reasoning = thinking || reasonIn(output.flatMap((message) => message.parts));
    for (const item of items) this.#readItem(item, reasoning);
  }

  #readItem(item: Foreign, reasoning: string | undefined): void {
    const { workflow } = this;
    const run = workflow.agent;
    if (isResult(item)) {
      const request = workflow.hosted.get(idOf(item)) ?? this.#lastSearch(item);
      if (!request) return;
      workflow.hosted.delete(request.callId);
      recordCall({ ...request, ...hostedEnding(item), run });
    } else if (isCall(item) && !asksForApproval(item)) {
      const request = { ...requestOf(item), reasoning };
      if (item.type === "hosted_tool_call") {
        const server = item.providerData?.server_label;
        recordCall({ ...request, ...hostedEnding(item), run, server });
      } else if (this.#runsRemotely(item)) {
        workflow.hosted.set(request.callId, request);
      } else if (item.type !== "tool_search_call") {
        workflow.ask(request);
      }
    }
  }

  /** The provider's search for tools has no call id that its result repeats. */
  #lastSearch(item: Foreign) {
    const waiting = item.type === "tool_search_output" ? [...this.workflow.hosted.values()] : [];
    return waiting.find((request) => request.tool === "tool_search");
  }

  #runsRemotely(item: Foreign): boolean {
    if (item.type === "tool_search_call") {
      return (item.execution ?? item.providerData?.execution) !== "client";
    }
    if (item.type !== "shell_call") return item.type === "program";
    const shell = this.request.tools?.find((tool: Foreign) => tool.type === "shell");
    return (shell?.environment?.type ?? "local") !== "local";
  }
}

function asksForApproval(item: Foreign): boolean {
  const kinds = [item.name, item.providerData?.type];
  return item.type === "hosted_tool_call" && kinds.includes("mcp_approval_request");
}

/** Puts each refusal in place of the result that the SDK has written for a refused handoff. */
function withRefusals(request: Foreign, refusals: Map<string, string>): Foreign {
  if (!refusals.size || !Array.isArray(request.input)) return request;
  const input = request.input.map((item: Foreign) =>
    item.type === "function_call_result" && refusals.has(item.callId)
      ? { ...item, output: { type: "text", text: refusals.get(item.callId) } }
      : item,
  );
  return { ...request, input };
}
