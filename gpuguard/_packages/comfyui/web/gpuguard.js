// One notice for a workflow that ran on a slower path. It sends nothing, and what it is given stays text.
import { api } from "../../scripts/api.js";

const dismissed = new Set();

function element(tag, properties, style = "") {
  const made = Object.assign(document.createElement(tag), properties);
  made.style.cssText = style;
  return made;
}

function describe(fault) {
  const fix = element(
    "textarea",
    { value: fault.fix, readOnly: true, rows: Math.min(fault.fix.split("\n").length + 4, 10) },
    "width:100%;box-sizing:border-box;font:12px monospace",
  );
  const copy = () => {
    fix.select();
    document.execCommand("copy"); // a page that is served over a LAN has no navigator.clipboard
  };
  return [
    element("p", { textContent: `${fault.summary} (${fault.code})` }),
    fix,
    element("button", { textContent: "Copy the fix", onclick: copy }, "margin:6px 6px 0 0"),
  ];
}

api.addEventListener("gpuguard.notice", ({ detail }) => {
  const faults = detail.faults.filter((fault) => !dismissed.has(fault.summary));
  if (!faults.length) return;
  document.getElementById("gpuguard-notice")?.remove();
  const notice = element(
    "div",
    { id: "gpuguard-notice", role: "status" },
    "position:fixed;right:16px;bottom:16px;z-index:1000;width:min(480px,90vw);max-height:80vh;overflow:auto;" +
      "padding:12px;border:1px solid #d9a400;border-radius:8px;background:#222;color:#eee;font:14px sans-serif",
  );
  const dismiss = () => {
    faults.forEach((fault) => dismissed.add(fault.summary));
    notice.remove();
  };
  notice.append(
    element("strong", { textContent: "gpuguard: this workflow ran more slowly than it could" }),
    ...faults.flatMap(describe),
    element("button", { textContent: "Dismiss", onclick: dismiss }),
  );
  document.body.append(notice);
});
