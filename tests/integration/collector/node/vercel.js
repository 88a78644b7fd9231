// Service "vercel-agent", on the Vercel AI SDK with a scripted model: the agent "support" calls
// lookup_order twice in parallel, then refund, which throws.
// With the argument "legacy", the SDK emits its ai.* spans in place of the GenAI conventions.
const { LegacyOpenTelemetry, OpenTelemetry } = require("@ai-sdk/otel");
const { generateText, registerTelemetry, stepCountIs, tool } = require("ai");
const { MockLanguageModelV4, mockValues } = require("ai/test");
const { z } = require("zod");
const { traced } = require("./tracing.js");

function reply(reason, ...content) {
  const usage = { inputTokens: { total: 10 }, outputTokens: { total: 5 } };
  return { content, finishReason: { unified: reason, raw: reason }, usage, warnings: [] };
}

function call(toolCallId, toolName, input) {
  return { type: "tool-call", toolCallId, toolName, input: JSON.stringify(input) };
}

const nextReply = mockValues(
  reply("tool-calls", call("call_1", "lookup_order", { order: "A-1" }), call("call_2", "lookup_order", { order: "B-2" })),
  reply("tool-calls", call("call_3", "refund", { order: "A-1", amount: 900 })),
  reply("stop", { type: "text", text: "The refund was refused." }),
);

// The first lookup waits for the second, so the two overlap and end in reverse order.
const secondLookup = Promise.withResolvers();

const tools = {
  lookup_order: tool({
    description: "Finds an order.",
    inputSchema: z.object({ order: z.string() }),
    async execute({ order }) {
      if (order === "A-1") await secondLookup.promise;
      else setImmediate(secondLookup.resolve);
      return { order, total: 42 };
    },
  }),
  refund: tool({
    description: "Refunds an order.",
    inputSchema: z.object({ order: z.string(), amount: z.number() }),
    async execute() {
      throw new RangeError("amount is above the order's total");
    },
  }),
};

traced("vercel-agent", async () => {
  registerTelemetry(process.argv[2] === "legacy" ? new LegacyOpenTelemetry() : new OpenTelemetry());
  await generateText({
    model: new MockLanguageModelV4({ doGenerate: async () => nextReply() }),
    prompt: "Look up orders A-1 and B-2, then refund 900 on A-1.",
    tools,
    stopWhen: stepCountIs(3),
    telemetry: { functionId: "support" },
  });
});
