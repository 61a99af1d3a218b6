// Making elements and formatting numbers. Text only ever enters the page as text nodes, never as HTML.
"use strict";

const byId = (id) => document.getElementById(id);

/** Makes an element. `tag` may have classes, as in "span.badge.bad". Children that are null or false are left out. */
function element(tag, ...children) {
  const [name, ...classes] = tag.split(".");
  const made = document.createElement(name);
  made.classList.add(...classes);
  fill(made, ...children);
  return made;
}

/** Replaces an element's children. Each is a node, a text or a list of those. */
function fill(parent, ...children) {
  parent.replaceChildren();
  for (const child of children.flat(Infinity)) {
    if (child !== null && child !== undefined && child !== false) parent.append(child);
  }
}

function button(label, onClick, tag = "button") {
  const made = element(tag, label);
  made.addEventListener("click", onClick);
  return made;
}

const TINY = 64; // pixels

/** Makes an <img>. A tiny picture is enlarged without smoothing, since each of its pixels counts. */
function pictureElement(tag, url, description) {
  const image = element(tag);
  image.addEventListener("load", () => {
    image.classList.toggle("tiny", Math.max(image.naturalWidth, image.naturalHeight) <= TINY);
  });
  image.src = url;
  image.alt = description;
  return image;
}

/** Gives a <select> its options, which are pairs of a value and a label, and chooses one. */
function setOptions(select, options, chosen) {
  const key = JSON.stringify(options);
  if (select.dataset.options !== key) {
    select.dataset.options = key;
    fill(select, options.map(([value, label]) => new Option(label, value)));
  }
  select.value = chosen ?? "";
}

/** Scrolls to a section, and moves the keyboard's focus there. */
function goToSection(id) {
  byId(id).focus({ preventScroll: true });
  byId(id).scrollIntoView();
}

/** Returns a number with about three digits, as `shown` in _levels.py does. */
function number(value) {
  if (value === null || value === undefined || Number.isNaN(value)) return "none";
  if (Math.abs(value) >= 100) return Math.round(value).toLocaleString("en");
  const rounded = Math.abs(value) >= 0.001 ? Number(value.toFixed(3)) : value;
  return String(Number(rounded.toPrecision(3)));
}

const counted = (count, one, many) => `${count.toLocaleString("en")} ${count === 1 ? one : many}`;
const distinct = (values) => [...new Set(values)];

// The runs' colours. Each can be seen on a light page and on a dark one.
const PALETTE = [
  "#2f7ed8", "#e8801a", "#0aa07a", "#cc5fa5", "#8a63d2", "#56b4e9", "#d6453d", "#8c6d46", "#a3a316", "#7f8791",
];
const paletteColour = (index) => PALETTE[index % PALETTE.length];

function swatch(colour) {
  const made = element("span.swatch");
  made.style.background = colour;
  return made;
}

const runName = (run) => element("span.run-name", swatch(paletteColour(run.colour)), run.name);
