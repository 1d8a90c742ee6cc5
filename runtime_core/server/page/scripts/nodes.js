// Builds elements from the server's Markdown trees. Only the tags and attributes that are named here can result.

import { copyButton } from "./clipboard.js";
import { element } from "./dom.js";

const PLAIN_TAGS = new Set("p ul li blockquote hr br em strong s code thead tbody tr".split(" "));
const CODE_CLASSES = new Set("comment keyword string number name deleted".split(" "));

const cell =
  (tag) =>
  ({ align }) =>
    element(tag, { className: ["center", "right"].includes(align) ? align : "" });
const heading = (level) => () => element(`h${Math.min(6, level + 2)}`); // below the page's own

const BUILDERS = new Map(
  Object.entries({
    a: ({ href }) =>
      /^(https?:\/\/|mailto:)/i.test(href)
        ? element("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" })
        : element("span"),
    ol: ({ start }) => element("ol", { start: Number(start ?? 1) }),
    span: (attributes) => element("span", { className: CODE_CLASSES.has(attributes.class) ? attributes.class : "" }),
    pre: () => element("pre", { tabIndex: 0 }),
    table: () => element("table", { tabIndex: 0 }),
    th: cell("th"),
    td: cell("td"),
    ...Object.fromEntries([1, 2, 3, 4, 5, 6].map((level) => [`h${level}`, heading(level)])),
  }),
);

export function nodeFrom(tree) {
  if (!Array.isArray(tree)) return document.createTextNode(tree);
  const [tag, attributes] = tree;
  const node = BUILDERS.get(tag)?.(attributes) ?? element(PLAIN_TAGS.has(tag) ? tag : "span");
  for (const child of tree.slice(2)) node.append(nodeFrom(child));
  if (tag === "td" && node.textContent.length > 30) node.classList.add("long");
  if (tag !== "pre") return node;
  const caption = element("figcaption", {}, element("span", {}, String(attributes.language ?? "")));
  caption.append(copyButton(() => node.textContent));
  return element("figure", { dir: "ltr" }, caption, node);
}
