// Starts the page. The findings are already there as HTML; this adds all that needs the data.
"use strict";

function setUpFindings() {
  for (const link of document.querySelectorAll(".finding [data-view]")) {
    link.addEventListener("click", () => jump(linkedState(link)));
  }
  for (const finding of document.querySelectorAll(".finding")) {
    const link = finding.querySelector(":scope > div > .links [data-view]");
    if (link) fill(finding.querySelector(".example"), exampleOf(linkedState(link)));
  }
}

async function main() {
  for (const mark of document.querySelectorAll("[data-colour]")) {
    mark.style.background = paletteColour(Number(mark.dataset.colour));
  }
  for (const link of document.querySelectorAll("[data-section]")) {
    link.addEventListener("click", () => goToSection(link.dataset.section));
  }
  await loadData();
  setUpFindings();
  setUpControls();
  setUpCurves();
  setUpGalleries();
  document.body.setAttribute("aria-busy", "false");
}

document.addEventListener("DOMContentLoaded", main);
