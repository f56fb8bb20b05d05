// Optional enhancements: immediate tooltips that also work by touch, and links that save a figure as SVG.
const tooltip = Object.assign(document.createElement("div"), { className: "tooltip", role: "tooltip", hidden: true });
document.querySelector(".unbraid").append(tooltip);

for (const title of document.querySelectorAll("svg title")) {
  title.parentNode.setAttribute("aria-label", title.textContent);
  title.remove();
}

function showTooltip(event) {
  const mark = event.target.closest("svg [aria-label]");
  tooltip.hidden = !mark;
  if (!mark) return;
  tooltip.textContent = mark.getAttribute("aria-label");
  const { clientX: x, clientY: y } = event;
  const below = y + 16 + tooltip.offsetHeight < innerHeight;
  tooltip.style.left = `${Math.max(4, Math.min(x + 12, document.documentElement.clientWidth - tooltip.offsetWidth - 4))}px`;
  tooltip.style.top = `${below ? y + 16 : y - 8 - tooltip.offsetHeight}px`;
}
document.addEventListener("pointermove", showTooltip);
document.addEventListener("pointerdown", showTooltip);
document.addEventListener("scroll", () => (tooltip.hidden = true));

for (const link of document.querySelectorAll(".save-svg")) {
  link.addEventListener("click", () => {
    const svg = new XMLSerializer().serializeToString(link.closest("figure").querySelector("svg"));
    link.href = `data:image/svg+xml;charset=utf-8,${encodeURIComponent(svg)}`;
  });
}
