// Unsent input. It is kept in the tab's session storage, so it survives a reload.

const getStorageKey = (id) => `loopwright.draft:${location.pathname}:${id}`;

export const loadDraft = (id) => JSON.parse(sessionStorage.getItem(getStorageKey(id))) ?? {};
export const clearDraft = (id) => sessionStorage.removeItem(getStorageKey(id));

export function saveDraft(id, draft) {
  try {
    sessionStorage.setItem(getStorageKey(id), JSON.stringify(draft));
  } catch {
    clearDraft(id); // The quota is exceeded, and an older draft must not be restored.
  }
}
