// Service "node-agent": the agent "support" calls lookup_order, which works, then refund, which fails.
const { SpanStatusCode, trace } = require("@opentelemetry/api");
const { traced } = require("./tracing.js");

function callTool(tracer, name, id, input, body) {
  const attributes = {
    "gen_ai.operation.name": "execute_tool",
    "gen_ai.tool.name": name,
    "gen_ai.tool.call.id": id,
    "gen_ai.tool.call.arguments": JSON.stringify(input),
  };
  tracer.startActiveSpan(`execute_tool ${name}`, { attributes }, (span) => {
    try {
      span.setAttribute("gen_ai.tool.call.result", JSON.stringify(body(input)));
    } catch (error) {
      span.recordException(error);
      span.setAttribute("error.type", error.name);
      span.setStatus({ code: SpanStatusCode.ERROR, message: error.message });
    } finally {
      span.end();
    }
  });
}

traced("node-agent", () => {
  const tracer = trace.getTracer("node-agent");
  const attributes = { "gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": "support" };
  tracer.startActiveSpan("invoke_agent support", { attributes }, (span) => {
    callTool(tracer, "lookup_order", "call_1", { order: "A-1" }, ({ order }) => ({ order, total: 42 }));
    callTool(tracer, "refund", "call_2", { order: "A-1", amount: 900 }, () => {
      throw new RangeError("amount is above the order's total");
    });
    span.end();
  });
});
