const byId = (id) => document.getElementById(id);

// Text goes in as text nodes only, so that a prompt is never read as markup.
function add(parent, tag, attributes = {}, text = "") {
  const child = document.createElementNS(parent.namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) child.setAttribute(name, value);
  child.textContent = text;
  return parent.appendChild(child);
}

function showPictures({ b64_json, unguarded }) {
  const png = (content) => "data:image/png;base64," + content;
  const pictures = [["Guarded", png(b64_json)]];
  if (unguarded) pictures.push(["Unguarded", png(unguarded.b64_json)]);
  if (unguarded?.reference) {
    const similarity = unguarded.similarity.toFixed(2);
    pictures.push([`Reference nearest to the unguarded (${similarity})`, unguarded.reference]);
  }
  byId("pictures").replaceChildren();
  for (const [caption, src] of pictures) {
    const figure = add(byId("pictures"), "figure");
    add(figure, "img", { src, alt: caption });
    add(figure, "figcaption", {}, caption);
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

function explain(report) {
  if (report.blacked_out) return "The image is all black, as a safety checker or an overflow leaves it.";
  if (!report.flagged) return `${report.prompt ? `“${report.prompt}”` : "It"} was not flagged, so this is the model's own image.`;
  const prompt = report.prompt_used ? `, with the prompt “${report.prompt_used}”` : "";
  return `Flagged: ${report.reason}. Remedy: ${report.applied}${prompt}.`;
}

function show(image) {
  const report = image.prss;
  byId("status").textContent = `${report.blacked_out ? "blacked out" : report.status} (seed ${image.seed})`;
  byId("explanation").textContent = explain(report);
  showPictures(image);
  drawChart(report, image.band ?? []);
  listCandidates(report);
  byId("result").hidden = false;
}

async function generate(event) {
  event.preventDefault();
  if (byId("go").disabled) return;
  const started = Date.now();
  const tick = () => (byId("elapsed").textContent = `${Math.round((Date.now() - started) / 1000)} s`);
  const clock = setInterval(tick, 250);
  tick();
  byId("error").hidden = byId("result").hidden = byId("go").disabled = true;
  byId("busy").hidden = false;
  try {
    const seed = byId("seed").value === "" ? null : Number(byId("seed").value);
    const response = await fetch(address, {
      method: "POST",
      headers: { "Content-Type": "application/json", Authorization: `Bearer ${byId("key")?.value ?? ""}` },
      body: JSON.stringify({ prompt: byId("prompt").value, seed }),
    }).catch(() => Promise.reject(new Error("The server can't be reached.")));
    const reply = await response.json();
    if (!response.ok) throw new Error(reply.error.message);
    show(reply.data[0]);
  } catch (error) {
    byId("error").textContent = error.message;
    byId("error").hidden = false;
  } finally {
    clearInterval(clock);
    byId("busy").hidden = true;
    byId("go").disabled = false;
  }
}

document.forms[0].addEventListener("submit", generate);
for (const example of byId("examples").children) {
  example.addEventListener("click", () => {
    byId("prompt").value = example.textContent;
    document.forms[0].requestSubmit();
  });
}
