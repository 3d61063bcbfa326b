// A report, in plain words.
const HEADINGS = {
  clean: "No sign of copying: clean",
  mitigated: "It looked like a copy, so it was drawn again: mitigated",
  unresolved: "It may be a copy: unresolved",
};
const PULLED = "The prompt pulled the picture much harder than ordinary prompts do, as a memorized one does.";
const SIGNS = {
  evidence: PULLED,
  "first step": PULLED,
  sketch: "A one-step preview showed that the model already knew this picture by heart.",
  picture: "The model could restore the finished picture from noise too well, as if it knew it by heart.",
  "upside down": "The model knew the finished picture far better than the same picture upside down, as if by heart.",
  lora: "A LoRA knew the whole picture, and not only its subject.",
  references: "The picture matched one that this server must not reproduce.",
};
const REMEDIES = {
  none: "as asked",
  "new-seed": "from new noise",
  replacement: "from another seed",
  "drop-words": "without the words that bring the copy back",
  "damp-prompt": "with the prompt's encoding blurred",
  attenuation: "with less attention to the words that stand out",
  paraphrase: "from a paraphrase",
  ss: "from a paraphrase",
  prss: "from a paraphrase, steering away from the memorized wording",
  pr: "with the prompt's encoding weakened, steering away from the memorized wording",
  pe: "with the prompt's encoding weakened",
  "lower-strength": "with the LoRA turned down",
  "steer-away": "steering away from the protected picture",
};

const how = (applied) => REMEDIES[applied] ?? `with the remedy ${applied}`;
const quoted = (text) => `“${text}”`;

function matchOf({ matched }) {
  const verb = { copy: "matched", close: "came close to", new: "was too near to" }[matched.verdict];
  return `It ${verb} the picture ${matched.path}, at a similarity of ${matched.similarity.toFixed(2)}.`;
}

function whatWasCopied(report, unguarded) {
  if (unguarded?.withheld) return "Without the guard, the model drew a protected picture, which is not shown.";
  if (unguarded?.reference) {
    if (unguarded.verdict === "copy") return `Without the guard, the model copied the picture ${unguarded.reference_name}.`;
    if (unguarded.verdict === "close") return `Without the guard, the model came close to the picture ${unguarded.reference_name}.`;
    if (!report.flagged || report.matched) return report.flagged ? matchOf(report) : "";
    return "The unguarded image matches none of the pictures that this server knows. It may copy another picture, or be a false alarm.";
  }
  if (report.matched) return matchOf(report);
  return report.flagged ? "This check reads the model's behaviour, so it can't name the training picture." : "";
}

function whatWasDone(report, replaces) {
  const outcome = report.would_have ?? report;
  const reworded = outcome.prompt_used === report.prompt ? "" : ` The wording was ${quoted(outcome.prompt_used)}.`;
  if (report.would_have) {
    const fate = outcome.status === "mitigated" ? "passed" : "not passed either";
    const more = outcome.llm_skipped ? " It would also have asked a language model for other wordings." : "";
    return `The guard only observed, so this is the model's own image. Otherwise it would have drawn it ${how(outcome.applied)}, which would have ${fate}.${more}`;
  }
  if (report.status === "unresolved") return "The guard found no way to draw it that passed its checks.";
  const instead = replaces === undefined ? "" : `Nothing that was drawn from seed ${replaces} passed. `;
  return `${instead}The guard drew it again ${how(report.applied)}, and that passed its checks.${reworded}`;
}

function explain({ prss: report, unguarded, replaces }) {
  if (report.flagged === undefined) return ["This server gives customers the status, and no more. The admin key, or --detailed, shows why."];
  if (report.blacked_out) return ["The image is all black, as a safety checker or an overflow leaves it."];
  const asked = report.prompt ? `You asked for ${quoted(report.prompt)}.` : "";
  const copied = whatWasCopied(report, unguarded);
  if (report.flagged) return [asked, `${SIGNS[report.flagged_by] ?? ""} ${copied}`, whatWasDone(report, replaces)];
  if (report.status !== "clean") return [asked, `It was not checked, since ${report.failure}.`];
  return [asked, `The checks found nothing, so this is the model's own image. ${copied}`];
}

function likeness(similarity, limit, verdict) {
  if (similarity === undefined || limit === undefined) return "";
  const words = { copy: "a copy", close: "close", new: "no match" };
  return `similarity ${similarity.toFixed(2)}, limit ${limit.toFixed(2)}: ${words[verdict]}`;
}
