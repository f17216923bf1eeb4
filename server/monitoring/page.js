// Draws the data that page.h describes.

const count = (number) => Math.round(number).toLocaleString("en-US");
const percent = (share) => `${+(100 * share).toFixed(2)}%`;
const digits = (number) => `${+number.toPrecision(4)}`;
const orDash = (value, format) => (value === null || value === undefined ? "–" : format(value));

function duration(seconds) {
  const whole = Math.round(seconds), two = (number) => String(number).padStart(2, "0");
  if (whole < 60) return `${+seconds.toFixed(1)}s`;
  if (whole < 3600) return `${Math.floor(whole / 60)}m${two(whole % 60)}s`;
  return `${Math.floor(whole / 3600)}h${two(Math.floor(whole / 60) % 60)}m`;
}

// A cell is text, or [text, class].
function table(id, head, rows) {
  const cell = (value) =>
    Array.isArray(value) ? html("td", { class: value[1] }, value[0]) : html("td", {}, value);
  const body = rows.map((row) => html("tr", {}, row.map(cell)));
  const titles = html("tr", {}, head.map((title) => html("th", {}, title)));
  const whole = html("table", {}, html("thead", {}, titles), html("tbody", {}, body));
  return html("div", { id, class: "scroll" }, whole);
}

function tiles(run, status) {
  const last = run.epochs.at(-1) ?? {};
  const now = status ?? run;
  const loss = status ? run.points.at(-1)?.loss : (last.train_loss ?? run.points.at(-1)?.loss);
  const entries = [
    ["Epoch", status ? `${status.epoch} of ${status.epochs}` : digits(run.epoch)],
    ["Updates", count(now.updates)],
    ["Examples a second", run.seconds > 0 ? count(run.examples / run.seconds) : "–"],
    ["Train loss", orDash(loss, digits)],
    last.validation_accuracy === null
      ? ["Validation loss", orDash(last.validation_loss, digits)]
      : ["Validation accuracy", orDash(last.validation_accuracy, percent)],
    status
      ? ["Last checkpoint", orDash(status.checkpoint?.seconds_ago, (ago) => `${duration(ago)} ago`)]
      : ["Training time", duration(run.seconds)],
  ];
  const tile = ([name, value]) =>
    html("section", {}, html("span", { class: "faint" }, name), html("b", {}, value));
  return html("div", { class: "row tiles" }, entries.map(tile));
}

function workers(run, status) {
  const speed = (worker) => (worker.examples_per_second ? count(worker.examples_per_second) : "–");
  const joins = new Map(run.workers.map((worker) => [worker.name, worker.joins]));
  const row = (worker, state) =>
    [worker.name, state, `${worker.lanes || "–"}`, speed(worker), `${joins.get(worker.name) ?? 0}`];
  const live = status && !run.status ? status.workers : null;
  const rows = (live ?? []).map((worker) => {
    const silence = worker.seconds_since_contact;
    if (silence >= 3) return row(worker, [`silent for ${duration(silence)}`, "warn"]);
    if (worker.seconds_stalled > 0) return row(worker, [`stalled for ${duration(worker.seconds_stalled)}`, "warn"]);
    return row(worker, worker.lanes ? ["working", "good"] : ["loading its data", "faint"]);
  });
  const names = new Set((live ?? []).map((worker) => worker.name));
  for (const worker of run.workers.filter(({ name }) => !names.has(name))) {
    if (worker.present && !live) rows.push(row(worker, ["stayed to the end", "good"]));
    else rows.push(row(worker, worker.error ? [worker.error, "bad"] : ["left", "faint"]));
  }
  const head = ["Name", "State", "Lanes", "Examples/s", "Joins"];
  return html("section", {}, html("h2", {}, "Workers"), table("workers", head, rows));
}

function tables(status) {
  if (!status?.tables.length) return null;
  const rows = status.tables.map((one) => [
    one.name, count(one.rows), count(one.counters), count(one.bytes), count(one.hits), count(one.misses),
  ]);
  const head = ["Name", "Rows", "Below min_count", "Bytes", "Hits", "Misses"];
  return html("section", {}, html("h2", {}, "Tables"), table("tables", head, rows));
}

function timeline(run, axis) {
  const lanes = [["joins", ["joined"]], ["faults", ["left", "resume", "failed"]], ["saves", ["checkpoint"]]];
  const clock = (time) =>
    new Date(1000 * time).toLocaleString(undefined, {
      month: "short", day: "numeric", hour: "2-digit", minute: "2-digit", second: "2-digit",
      hourCycle: "h23",
    });
  // Of checkpoints in a row, only the newest is listed.
  const listed = run.events.filter(
    (event, i) => event.kind !== "checkpoint" || run.events[i + 1]?.kind !== "checkpoint",
  );
  const rows = listed.reverse().map((event) => [
    [clock(event.time), "tight"], [event.epoch.toFixed(2), "tight"], [event.text, event.kind],
  ]);
  const dropped = `${count(run.events_dropped)} older events are only in metrics.jsonl.`;
  return html(
    "section", {}, html("h2", {}, "Timeline"), eventChart(axis, lanes, run.events),
    table("events", ["Time", "Epoch", "Event"], rows),
    run.events_dropped ? html("p", { class: "faint" }, dropped) : null,
  );
}

function charts(data, axis) {
  const labels = [...new Set(data.runs.map((run) => run.label))];
  // Compared runs take their color from their label, and a single run from the curve.
  const curve = (list, key, label, color) =>
    data.runs.map((run) => ({
      rows: run[list], key, label: run.label ?? label,
      color: `c${data.table ? labels.indexOf(run.label) % 8 : color}`,
    }));
  const train = curve("points", "loss", "train", 0);
  const validation = curve("epochs", "validation_loss", "validation", 1);
  const has = (key) => data.runs.some((run) => run.epochs.some((epoch) => epoch[key] !== null));
  const accuracy = curve("epochs", "validation_accuracy", "validation", 1);
  const speed = curve("points", "speed", "all workers", 2);
  const staleness = curve("points", "staleness", "updates that a contribution missed", 4);
  const all = data.table
    ? [lineChart("Train loss", axis, train), has("validation_loss") && lineChart("Validation loss", axis, validation)]
    : [lineChart("Loss", axis, [...train, ...validation])];
  all.push(
    has("validation_accuracy") && lineChart("Accuracy", axis, accuracy, { format: percent }),
    lineChart("Examples a second", axis, speed, { fromZero: true }),
    lineChart("Staleness", axis, staleness, { fromZero: true }),
  );
  return all.filter(Boolean);
}

function body(data, axisKey) {
  const [run] = data.runs, status = data.status;
  if (status?.shard > 0) {
    const place = `This is shard ${status.shard} of ${status.shards}, at update ${count(status.updates)}.`;
    return [html("p", {}, `${place} The monitor of shard 0 shows the job.`)];
  }
  const end = Math.max(...data.runs.map((one) => one[axisKey]));
  const axis = makeAxis(axisKey, end, axisKey === "seconds" ? "s" : "");
  if (data.table) {
    const results = html("section", {}, table("results", data.table[0], data.table.slice(1)));
    return [html("div", { class: "row" }, results), html("div", { class: "row halves" }, charts(data, axis))];
  }
  const trouble = run.error || (status?.checkpoint_error && `The latest checkpoint failed: ${status.checkpoint_error}`);
  return [
    trouble ? html("p", { class: "bad" }, trouble) : null,
    status?.rounds ? html("progress", { value: status.round, max: status.rounds }) : null,
    tiles(run, status),
    html("div", { class: "row halves" }, charts(data, axis), workers(run, status), timeline(run, axis), tables(status)),
  ];
}

function main() {
  let data = JSON.parse(document.getElementById("data").textContent);
  let answering = true;
  const [title, badge, subtitle, content] = [
    html("h1", {}), html("span", { id: "state" }), html("p", { class: "faint" }), html("main", {}),
  ];
  const axis = html(
    "select", {}, html("option", { value: "epoch" }, "epochs"),
    html("option", { value: "seconds" }, "training time"),
  );
  const header = html("header", {}, title, badge, html("label", {}, "Plot against ", axis));
  document.body.append(header, subtitle, content);

  function draw() {
    const ended = data.table ? "" : data.runs[0].status;
    const state = ended || (answering ? (data.status?.state ?? "") : "the server does not answer");
    const mood = { finished: "good", training: "good", failed: "bad" }[state] ?? "warn";
    title.textContent = data.title || data.status?.name || "Accrual";
    document.title = `${title.textContent} · Accrual`;
    subtitle.textContent = data.subtitle;
    badge.textContent = state;
    badge.className = state ? `badge ${mood}` : "";
    const scrolled = [...content.querySelectorAll(".scroll")].map((box) => [box.id, box.scrollTop]);
    content.replaceChildren(...body(data, axis.value).filter(Boolean));
    for (const [id, top] of scrolled) document.getElementById(id)?.scrollTo(0, top);
  }

  // It goes on asking while the server is away, which may be for a restart.
  async function refresh() {
    try {
      const response = await fetch(`page.json${location.search}`, { signal: AbortSignal.timeout(10000) });
      answering = response.ok;
      if (answering) data = await response.json();
    } catch {
      answering = false;
    }
    // Drawing would drop what the reader has selected.
    if (getSelection().isCollapsed) draw();
    if (data.runs[0].status !== "finished") setTimeout(refresh, answering ? 1000 : 5000);
  }

  axis.addEventListener("change", draw);
  draw();
  if (data.status) setTimeout(refresh, 1000);
}

main();
