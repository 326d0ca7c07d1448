// The entry point: sign-in, hash routing, the theme and keyboard shortcuts.

import { clearToken, getJson, hasToken, saveToken, startPolling } from "./api.js";
import { createChatView } from "./chat.js";
import { h, renderEmptyState, renderError, setChildren } from "./dom.js";
import { createEvaluationsView } from "./evaluations.js";
import { createInboxView } from "./inbox.js";
import { createApprovalsView } from "./remembered.js";
import { createRunsView } from "./runs.js";
import { createSessionView } from "./session.js";
import { createSpendView } from "./spend.js";

/** Each takes {serverInfo, id, query, signal} and returns an element. Navigation aborts `signal`. */
const VIEW_FACTORIES = new Map([
  ["", createRunsView],
  ["inbox", createInboxView],
  ["spend", createSpendView],
  ["approvals", createApprovalsView],
  ["evaluations", createEvaluationsView],
  ["chat", createChatView],
  ["sessions", createSessionView],
]);
const THEME_STORAGE_KEY = "loopwright.theme";

const main = document.querySelector("main");
const nav = document.querySelector("nav");
const getElement = (id) => document.getElementById(id);

let serverInfo = null;
let viewController = new AbortController();

async function renderRoute() {
  viewController.abort();
  const { signal } = (viewController = new AbortController());
  if (location.hash.startsWith("#token=")) {
    saveToken(decodeURIComponent(location.hash.slice("#token=".length)));
    history.replaceState(null, "", "#/");
    serverInfo = null;
  }
  const [path, query] = location.hash.slice(2).split("?");
  const [name, id = ""] = path.split("/");
  try {
    if (!serverInfo) updateNavbar((serverInfo = await getJson("about", {}, signal)));
    for (const link of nav.children) {
      link.ariaCurrent = link.hash === `#/${name === "sessions" ? "" : name}` ? "page" : null;
    }
    const createView = VIEW_FACTORIES.get(name) ?? (() => renderEmptyState("Page not found"));
    const params = { id: decodeURIComponent(id), query: new URLSearchParams(query) };
    const element = await createView({ ...params, serverInfo, signal });
    if (signal.aborted) return;
    setChildren(main, element);
    document.title = `${element.querySelector("h1")?.textContent ?? "Page"} · loopwright`;
    main.scrollTop = 0;
    (element.querySelector("[data-autofocus]") ?? main).focus({ preventScroll: true });
    element.dispatchEvent(new Event("mounted"));
    dispatchEvent(new Event("pendingchanged"));
  } catch (error) {
    if (signal.aborted) return;
    setChildren(main, renderError(error, renderRoute));
    document.title = "loopwright";
  }
}

function updateNavbar({ agent, user, operator, tenant }) {
  nav.hidden = false;
  getElement("evaluations").hidden = !operator || tenant !== null;
  getElement("sign-out").hidden = !hasToken();
  getElement("new-chat").hidden = !agent;
  getElement("identity").textContent = [agent, user].filter(Boolean).join(" · ");
}

async function updatePendingCount() {
  if (!serverInfo) return;
  const { length } = await getJson("pending", { limit: 20, include_running: true });
  const textContent = length < 20 ? length : "20+";
  Object.assign(getElement("pending-count"), { hidden: !length, textContent });
}

function showSignInForm() {
  viewController.abort();
  serverInfo = null;
  nav.hidden = getElement("new-chat").hidden = getElement("sign-out").hidden = true;
  setChildren(getElement("identity"));
  document.title = "Sign in · loopwright";
  const isRetry = hasToken();
  // Other requests that were in flight get a 401 too, and must not erase what was typed since.
  if (!isRetry && main.querySelector(".sign-in")) return;
  clearToken();
  const input = h("input", {
    type: "password",
    autocomplete: "off",
    "aria-label": "Token",
    placeholder: "Token",
    required: true,
  });
  const onsubmit = (event) => {
    event.preventDefault();
    saveToken(input.value.trim());
    renderRoute();
  };
  const helpText =
    "Paste the token that the server printed. If this page is part of an application, sign in there first.";
  const error = isRetry && h("p.danger", { role: "alert" }, "That token was not accepted.");
  const form = h("form.row", { onsubmit }, input, h("button.primary", "Sign in"));
  setChildren(main, h(".empty-state.sign-in", h("h1", "Sign in"), h("p", helpText), form, error));
  input.focus();
}

function signOut() {
  clearToken();
  sessionStorage.clear(); // It holds drafts.
  location.reload();
}

function toggleTheme() {
  const { dataset } = document.documentElement;
  const prefersDark = matchMedia("(prefers-color-scheme: dark)").matches;
  const isDark = dataset.theme ? dataset.theme === "dark" : prefersDark;
  localStorage.setItem(THEME_STORAGE_KEY, (dataset.theme = isDark ? "light" : "dark"));
}

/** Move the focus by `offset` through the view's runs, steps or pending calls. */
function moveFocus(offset) {
  const items = [...main.querySelectorAll("[data-nav-item]")];
  const index = items.indexOf(document.activeElement.closest("[data-nav-item]"));
  items[Math.max(index + offset, 0)]?.focus();
}

const SHORTCUTS = {
  j: () => moveFocus(1),
  k: () => moveFocus(-1),
  "/": () => main.querySelector("input[type=search], .composer textarea")?.focus(),
  r: () => (location.hash = "#/"),
  i: () => (location.hash = "#/inbox"),
  s: () => (location.hash = "#/spend"),
  e: () => !getElement("evaluations").hidden && (location.hash = "#/evaluations"),
  n: () => serverInfo?.agent && (location.hash = "#/chat"),
};

addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.target.matches("input, select, textarea")) {
    if (event.key === "Escape") event.target.blur();
  } else if (Object.hasOwn(SHORTCUTS, event.key)) {
    event.preventDefault();
    SHORTCUTS[event.key]();
  }
});
addEventListener("hashchange", renderRoute);
addEventListener("sessiondeleted", () => {
  history.replaceState(null, "", location.hash.split("?")[0]); // `?new` would wait for a worker.
  renderRoute();
});
addEventListener("signedout", showSignInForm);
addEventListener("pendingchanged", () => updatePendingCount().catch(() => {}));
addEventListener("connectionchanged", ({ detail: isConnected }) => {
  getElement("connection-warning").hidden = isConnected;
});
getElement("sign-out").addEventListener("click", signOut);
getElement("theme").addEventListener("click", toggleTheme);
document.documentElement.dataset.theme = localStorage.getItem(THEME_STORAGE_KEY) ?? "";
startPolling(5000, new AbortController().signal, updatePendingCount);
renderRoute();
