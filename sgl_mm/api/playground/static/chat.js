import { duration, element, figures, following, showTurns, warning } from "./dom.js";
import { events } from "./server.js";

const paragraph = (text) => element("p", { className: "text", dir: "auto" }, text);

/** Shows a question and streams its answer, and adds both to `history`. If it throws, it leaves no trace. */
export async function ask(history, text, attachments, { detail, ...sampling }, signal) {
  const shown = [...attachments.map((attachment) => attachment.preview()), ...(text ? [paragraph(text)] : [])];
  const question = element("article", { className: "user", ariaLabel: "You" }, ...shown);
  const words = paragraph("");
  const answer = element("article", { className: "assistant", ariaLabel: "Model", ariaBusy: "true" }, words);
  showTurns(question, answer);

  const message = { role: "user", content: [] };
  const reply = { text: "" };
  let frame = null; // a quick model sends many tokens between two frames, and a layout for each would lock the page
  const paint = () => {
    frame = null;
    following(() => (words.textContent = reply.text.trimStart()));
  };
  try {
    message.content = await Promise.all(attachments.map((attachment) => attachment.part(detail)));
    if (text) message.content.push({ type: "text", text });
    const body = { messages: [...history, message], stream: true, stream_options: { include_usage: true }, ...sampling };
    reply.sentAt = performance.now();
    for await (const chunk of events("v1/chat/completions", body, signal)) {
      reply.firstAt ??= performance.now(); // the server sends nothing before its first token
      reply.lastAt = performance.now();
      reply.usage = chunk.usage;
      reply.warnings = chunk.warnings;
      reply.ending = chunk.choices[0]?.finish_reason ?? reply.ending;
      reply.text += chunk.choices[0]?.delta.content ?? "";
      frame ??= requestAnimationFrame(paint);
    }
  } catch (error) {
    if (!signal.aborted || !reply.text) {
      question.remove();
      answer.remove();
      throw error;
    }
  }
  history.push(message, { role: "assistant", content: reply.text });
  paint();
  answer.ariaBusy = "false";
  following(() => answer.append(summary(reply), ...(reply.warnings ?? []).map(warning)));
}

function summary({ sentAt, firstAt, lastAt, usage, ending }) {
  const first = `First token in ${duration(firstAt - sentAt)}`;
  if (!usage) return figures(first, "Stopped");
  const cached = usage.prompt_tokens_details.cached_tokens;
  const meter = element("meter", { max: usage.prompt_tokens, value: cached, ariaHidden: "true" });
  const canTime = usage.completion_tokens > 1 && lastAt - firstAt >= 100;
  return figures(
    first,
    [meter, `${cached} of ${usage.prompt_tokens} prompt tokens from the cache`],
    canTime && `${(((usage.completion_tokens - 1) * 1000) / (lastAt - firstAt)).toFixed(1)} tokens/s`,
    ending === "length" && "Cut off at the token limit",
  );
}
