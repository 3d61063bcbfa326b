const byId = (id) => document.getElementById(id);

// Text goes in as text nodes only, so that a prompt is never read as markup.
function add(parent, tag, attributes = {}, text = "") {
  const child = document.createElementNS(parent.namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) child.setAttribute(name, value);
  child.textContent = text;
  return parent.appendChild(child);
}

function showPictures({ b64_json, unguarded, prss: report }) {
  const png = (content) => "data:image/png;base64," + content;
  const limit = unguarded?.limit ?? report.scores?.find((each) => each.detector === "references")?.limit;
  const ours = likeness(unguarded?.guarded_similarity ?? report.nearest?.similarity, limit, unguarded?.guarded_verdict ?? report.nearest?.verdict);
  const pictures = b64_json ? [["What you get", png(b64_json), ours]] : [];
  if (unguarded?.b64_json) pictures.push(["Without the guard", png(unguarded.b64_json), likeness(unguarded.similarity, limit, unguarded.verdict)]);
  if (unguarded?.reference) pictures.push(["The known picture nearest to that", unguarded.reference, unguarded.reference_name]);
  byId("pictures").replaceChildren();
  for (const [title, src, detail] of pictures) {
    const figure = add(byId("pictures"), "figure");
    add(figure, "img", { src, alt: title });
    const caption = add(figure, "figcaption");
    add(caption, "b", {}, title);
    caption.append(detail);
  }
}

function drawChart(report, band) {
  const chart = byId("chart");
  const measured = (trace) =>
    trace.filter((step) => step.magnitude !== null).map((step) => [step.timestep, step.magnitude]);
  const runs = [
    ...report.rejected.map((attempt) => ["#c62f25", measured(attempt.trace)]),
    ["#1f5fbf", measured(report.trace)],
  ];
  const outline = [...band.map(([t, low]) => [t, low]), ...band.map(([t, , high]) => [t, high]).reverse()];
  const top = Math.max(...[...outline, ...runs.flatMap(([, run]) => run)].map(([, m]) => m));
  // A model with no guidance, guarded by references alone, has no magnitudes.
  byId("magnitudes").hidden = top === -Infinity;
  if (top === -Infinity) return;
  const first = report.trace[0].timestep;
  const x = (timestep) => 50 + 650 * (1 - timestep / first);
  const y = (magnitude) => 210 - (200 * magnitude) / top;
  const points = (run) => run.map(([t, m]) => [x(t), y(m)]).join(" ");

  chart.replaceChildren();
  add(chart, "polygon", { points: points(outline), fill: "#e1e5ea" });
  add(chart, "path", { d: "M50 10V210H700", fill: "none", stroke: "#59636e" });
  for (const share of [0, 0.25, 0.5, 0.75, 1]) {
    add(chart, "text", { x: 44, y: y(top * share) + 4, "text-anchor": "end" }, (top * share).toFixed(1));
    add(chart, "text", { x: x(first * share), y: 226, "text-anchor": "middle" }, Math.round(first * share));
  }
  add(chart, "text", { x: 375, y: 245, "text-anchor": "middle" }, "timestep");
  for (const [colour, run] of runs) {
    add(chart, "polyline", { points: points(run), fill: "none", stroke: colour, "stroke-width": 2 });
    for (const [t, m] of run) add(chart, "circle", { cx: x(t), cy: y(m), r: 3, fill: colour });
  }
}

function listCandidates(report) {
  byId("tried").hidden = report.candidates.length === 0;
  byId("candidates").replaceChildren();
  for (const { prompt, score } of report.candidates) {
    const stopped = report.rejected.find((attempt) => attempt.prompt === prompt);
    const row = add(byId("candidates"), "tr");
    add(row, "td", {}, score.toFixed(2));
    add(row, "td", { class: "typed" }, prompt);
    add(row, "td", {}, prompt === report.prompt_used ? "used" : (stopped?.reason ?? "passed over"));
  }
}

function listAttempts(images) {
  byId("attempts").replaceChildren();
  for (const { seed, prss: report, withheld } of images) {
    const last = { applied: report.applied, prompt: report.prompt_used, reason: report.failure };
    for (const { applied, prompt, reason } of [...(report.rejected ?? []), ...(withheld ? [last] : [])]) {
      const row = add(byId("attempts"), "tr");
      add(row, "td", {}, seed);
      add(row, "td", { class: "typed" }, how(applied) + (prompt === report.prompt ? "" : `: ${quoted(prompt)}`));
      add(row, "td", { class: "typed" }, reason);
    }
  }
  byId("runs").hidden = byId("attempts").children.length === 0;
}

// `images` has the one that was delivered, or all that were drawn in vain.
function show(images, reply) {
  const [image] = images;
  const report = image.prss;
  const heading = image.withheld ? "No image was delivered: unresolved" : HEADINGS[report.status];
  byId("status").textContent = `${report.blacked_out ? "Blacked out" : heading} (seed ${image.seed})`;
  byId("explanation").replaceChildren();
  for (const text of explain(image)) if (text) add(byId("explanation"), "p", {}, text.trim());
  const end = report.prompt_unread ? `It never saw ${quoted(report.prompt_unread)}` : `Its end was cut`;
  byId("cut").textContent = `The prompt is longer than the model can read. ${end}.`;
  byId("cut").hidden = !report.prompt_unread && !(takesPrompt && reply.ignored?.prompt);
  const changes = image.withheld ? [] : (report.changes ?? []);
  byId("changes").replaceChildren();
  for (const text of changes) add(byId("changes"), "p", {}, text);
  byId("changes").hidden = changes.length === 0;
  showPictures(image);
  listAttempts(images);
  if (!(byId("measurements").hidden = !report.trace)) {
    byId("reason").textContent = report.flagged ? `Flagged because ${report.reason}.` : "";
    drawChart(report, image.band ?? []);
    listCandidates(report);
  }
  byId("request").textContent = `Request ${reply.request_id}`;
  byId("result").hidden = false;
}

function readForm() {
  const [prompt, seed, key] = ["prompt", "seed", "key"].map((id) => byId(id)?.value);
  if (takesPrompt && !prompt.trim()) throw new Error("The prompt is empty. Type one, or pick an example.");
  if (!/^\s*\d*\s*$/.test(seed) || !Number.isSafeInteger(Number(seed))) {
    throw new Error("The seed must be a whole number from 0 up, or empty for a random one.");
  }
  if (key?.trim() === "" && byId("key").required) throw new Error("This server needs an API key.");
  const [odd] = key?.match(/[^\x00-\xff]/u) ?? [];
  if (odd) throw new Error(`The API key holds ${quoted(odd)}, which no key can. A word processor may have put it there, for a hyphen or a quote.`);
  return {
    method: "POST",
    headers: { "Content-Type": "application/json", Authorization: `Bearer ${key?.trim() ?? ""}` },
    body: JSON.stringify({ prompt: takesPrompt ? prompt : null, seed: seed.trim() ? Number(seed) : null }),
  };
}

// On a phone, the form and the examples leave no room for the answer.
function bringIntoView(...parts) {
  const shown = parts.filter((part) => part.offsetParent);
  const boxes = shown.map((part) => part.getBoundingClientRect());
  // Pictures that are still being decoded have no height yet.
  const room = shown.includes(byId("pictures")) ? 260 : 0;
  const isOut = (box) => box.top < 0 || Math.max(box.bottom, box.top + room) > innerHeight;
  if (boxes.some(isOut)) shown[0].scrollIntoView();
}

let running = new AbortController();

async function generate(event) {
  event.preventDefault();
  // Only the latest request may touch the page. Hanging up also frees the server.
  running.abort();
  const { signal } = (running = new AbortController());
  const started = Date.now();
  const tick = () => (byId("elapsed").textContent = `${Math.round((Date.now() - started) / 1000)} s`);
  const clock = setInterval(tick, 250);
  tick();
  byId("error").hidden = byId("result").hidden = true;
  byId("busy").hidden = false;
  bringIntoView(byId("busy"));
  try {
    const failing = (message) => () => Promise.reject(new Error(message));
    const response = await fetch(address, { ...readForm(), signal }).catch(failing("The server can't be reached."));
    const reply = await response.json().catch(failing(`The server answered with the status ${response.status}.`));
    if (signal.aborted) return;
    if (response.ok) return show(reply.data, reply);
    if (reply.unresolved) show(reply.unresolved.map((image) => ({ ...image, withheld: true })), reply);
    throw new Error(reply.error.message);
  } catch (error) {
    if (signal.aborted) return;
    byId("error").textContent = error.message;
    byId("error").hidden = false;
  } finally {
    clearInterval(clock);
    if (!signal.aborted) {
      byId("busy").hidden = true;
      bringIntoView(...["error", "status", "pictures"].map(byId));
    }
  }
}

document.forms[0].addEventListener("submit", generate);
for (const example of byId("examples").querySelectorAll("button")) {
  example.addEventListener("click", () => {
    byId("prompt").value = example.textContent;
    document.forms[0].requestSubmit();
  });
}
