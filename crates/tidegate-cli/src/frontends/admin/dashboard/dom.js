// Builds and updates the page. Text only ever becomes a text node, so a key cannot become markup.

/** @typedef {Node | string | false | null | undefined} Child */

/**
 * @param {string} tag A tag, and classes after full stops.
 * @param {Record<string, string>} attributes
 * @param {...(Child | Child[])} children
 */
export function make(tag, attributes, ...children) {
  const [name, ...classes] = tag.split(".");
  const isDrawing = name === "svg" || name === "path";
  const element = isDrawing ? document.createElementNS("http://www.w3.org/2000/svg", name) : document.createElement(name);
  element.classList.add(...classes.filter(Boolean));
  for (const [attribute, value] of Object.entries(attributes)) element.setAttribute(attribute, value);
  for (const child of children.flat()) if (child) element.append(child);
  return element;
}

/**
 * @param {string} tag
 * @param {...(Child | Child[])} children
 */
export const plain = (tag, ...children) => make(tag, {}, ...children);

/**
 * Changes only what differs, so that focus, selection and scrolling outlive each second's update.
 * @param {Element} parent
 * @param {Child[]} wanted
 */
export function update(parent, wanted) {
  const nodes = wanted.flatMap((child) => (typeof child === "string" ? [new Text(child)] : child ? [child] : []));
  while (parent.childNodes.length > nodes.length) parent.lastChild?.remove();
  nodes.forEach((node, nth) => {
    const old = parent.childNodes[nth];
    if (!old) {
      parent.append(node);
    } else if (old instanceof Element && node instanceof Element && old.tagName === node.tagName) {
      for (const name of old.getAttributeNames()) if (!node.hasAttribute(name)) old.removeAttribute(name);
      for (const { name, value } of node.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
      update(old, [...node.childNodes]);
    } else if (!old.isEqualNode(node)) {
      old.replaceWith(node);
    }
  });
}

/**
 * @template {Element} T
 * @param {string} selector
 * @param {new () => T} kind
 */
export function find(selector, kind) {
  const found = document.querySelector(selector);
  if (!(found instanceof kind)) throw new Error(`the page has no ${selector}`);
  return found;
}
