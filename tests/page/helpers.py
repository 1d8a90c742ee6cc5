"""What the page's tests share, other than fixtures."""

import pytest

expect = pytest.importorskip("playwright.sync_api", reason="the page's tests need playwright").expect

_WITH_STORE = """([key, record]) => new Promise((resolve) => {
  indexedDB.open("runtime-core").onsuccess = ({ target: { result: database } }) => {
    const store = database.transaction("records", "readwrite").objectStore("records");
    if (key) store.put(record, key);
    const [keys, values] = [store.getAllKeys(), store.getAll()];
    store.transaction.oncomplete = () => resolve(Object.fromEntries(keys.result.map((k, i) => [k, values.result[i]])));
    database.close();
  };
})"""


def records(page, key=None, record=None):
    """Return what the browser has stored, after writing the given record."""
    return page.evaluate(_WITH_STORE, [key, record])


def next_poll(page):
    page.clock.fast_forward(3000)


def press(page, label):
    page.get_by_role("button", name=label, exact=True).last.click()


def set_options(page, **values):
    press(page, "Options")
    for name, value in values.items():
        page.fill(f"[name={name}]", value)
    press(page, "Done")
