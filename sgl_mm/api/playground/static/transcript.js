import { duration, element, figures, showTurns, warning } from "./dom.js";
import { json } from "./server.js";

/** Shows a recording with its transcript, which follows the player and seeks in it. */
export async function transcribe(attachment, language, signal) {
  const player = attachment.preview();
  const waiting = element("p", { className: "text note" }, "Transcribing");
  const title = element("h2", {}, attachment.file.name);
  const card = element("article", { className: "transcript", ariaBusy: "true" }, title, player, waiting);
  showTurns(card);

  const sentAt = performance.now();
  const reply = await request(attachment.file, language, signal).catch((error) => {
    card.remove();
    throw error;
  });
  const timed = []; // nodes, each with its start and end
  const words = (reply.words ?? []).toReversed();
  const rows = reply.segments.map((segment) => {
    const time = element("time", {}, clock(segment.start));
    const text = element("span", { className: "text", dir: "auto" }, ...withWords(segment.text.trim(), words, timed));
    const button = element("button", { type: "button" }, time, text);
    button.onclick = (event) => {
      player.currentTime = (timed.find(({ node }) => node === event.target) ?? segment).start;
      player.play().catch(() => {}); // a format that the browser lacks
    };
    timed.push({ ...segment, node: button });
    return element("li", {}, button);
  });
  player.ontimeupdate = () => {
    const now = player.currentTime + 0.001; // a seek may land just short
    for (const { node, start, end } of timed) node.ariaCurrent = start <= now && now < end ? "true" : null;
  };
  waiting.replaceWith(
    rows.length ? element("ol", {}, ...rows) : element("p", {}, "No speech was found."),
    figures(
      `${duration(reply.duration * 1000)} of audio in ${duration(performance.now() - sentAt)}`,
      reply.language !== "unknown" && `Language: ${reply.language}`,
    ),
    ...(reply.warnings ?? []).map(warning),
  );
  card.ariaBusy = "false";
  card.scrollIntoView();
}

let alignsWords = true; // until the model refuses

async function request(file, language, signal) {
  const body = new FormData();
  body.append("file", file);
  body.append("response_format", "verbose_json");
  body.append("language", language);
  if (alignsWords) body.append("timestamp_granularities[]", "word");
  try {
    return await json("v1/audio/transcriptions", { method: "POST", body, signal });
  } catch (error) {
    if (!alignsWords || error.param !== "timestamp_granularities") throw error;
    alignsWords = false;
    return request(file, language, signal);
  }
}

/** A segment's text with a span around each of its words, which it pops off `words`. The spacing stays its own. */
function withWords(text, words, timed) {
  const nodes = [];
  for (let at; words.length && (at = text.indexOf(words.at(-1).word)) >= 0; ) {
    const word = words.pop();
    const node = element("span", {}, word.word);
    timed.push({ ...word, node });
    nodes.push(text.slice(0, at), node);
    text = text.slice(at + word.word.length);
  }
  return [...nodes, text];
}

function clock(seconds) {
  const time = new Date(seconds * 1000).toISOString();
  return time.slice(seconds < 3600 ? 14 : 11, 19);
}
