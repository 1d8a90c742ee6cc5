"""What the browser keeps, with two tabs, no room, and records that this version cannot read."""

import json

from tests.page.helpers import expect, press, records, set_options
from tests.support.servers import until


def downloaded(page, action):
    with page.expect_download() as download:
        action()
    return download.value.path()


def test_everything_survives_a_reload(page, ask):
    set_options(page, system="Be brief.", temperature="0,7")
    ask.turn("one", "**1**")
    answer = ask("two")
    answer.say("cut", reasoning="hm")
    expect(page.locator(".answer").last).to_have_text("cut")
    page.fill("#message", "unsent")
    page.clock.fast_forward(3000)
    answer.say(" short")
    until(lambda: "cut short" in str(records(page)))
    page.reload()
    expect(page.locator(".answer strong")).to_have_text("1")
    expect(page.locator(".outcome").last).to_have_text("Unfinished")
    expect(page.locator(".thinking").last).to_have_text("hm")
    expect(page.locator("#message")).to_have_value("unsent")
    rest = ask.by("Continue")
    assert (rest.said[0], rest.said[-1]) == (("system", "Be brief."), ("assistant", "cut short"))
    assert rest.options["temperature"] == 0.7
    rest.finish()

    press(page, "New chat")
    page.fill("#message", "only a draft")
    press(page, "New chat")
    press(page, "Draft: only a draft")
    expect(page.locator("#message")).to_have_value("only a draft")
    assert {record["version"] for record in records(page).values()} == {1}


def test_chats_are_renamed_exported_deleted_and_imported(page, ask):
    ask.turn("one", "1")
    press(page, "More for one")
    press(page, "Rename")
    page.keyboard.type("Numbers\n")
    ask.turn("two", "2")
    expect(page).to_have_title("Numbers · runtime-core")
    text = downloaded(page, lambda: press(page, "Export")).read_text()
    assert text == "# Numbers\n\n## You\n\none\n\n## <i>tiny</i>\n\n1\n\n## You\n\ntwo\n\n## <i>tiny</i>\n\n2\n"
    backup = downloaded(page, lambda: press(page, "Export all"))

    stored = records(page)
    press(page, "Delete")
    expect(page.locator("article, .opener")).to_have_count(0)
    assert records(page) == {}
    page.evaluate("() => { [IDBObjectStore.prototype.put, window.put] = [null, IDBObjectStore.prototype.put] }")
    press(page, "Undo")
    expect(page.locator("#notices")).to_contain_text('"Numbers" is not back yet')
    page.evaluate("() => { IDBObjectStore.prototype.put = put }")
    press(page, "Undo")
    expect(page.locator(".answer")).to_have_text(["1", "2"])
    assert records(page) == stored

    page.set_input_files("#import-file", backup)
    expect(page.locator("#notices")).to_contain_text("Imported 0 chats. Left out: 1 already here.")
    ask.turn("three", "3")
    page.set_input_files("#import-file", backup)
    expect(page.locator(".opener")).to_have_text(["Numbers", "Numbers"])

    press(page, "Rename")
    page.keyboard.type("Newer")
    page.locator(".opener").hover()  # the other chat's
    page.mouse.down()
    expect(page).to_have_title("Newer · runtime-core")  # the list changes in the middle of the click
    page.mouse.up()
    expect(page.locator(".answer")).to_have_text(["1", "2"])
    page.set_input_files("#import-file", {"name": "x.json", "mimeType": "", "buffer": b"[1"})
    expect(page.locator("#notices")).to_contain_text("x.json is not a file from")


def test_an_imported_chat_is_checked(page, server):
    def attaching(url):
        return {"role": "user", "content": "", "attachments": [{"name": "a", "text": "", "url": url}]}

    said = {"role": "assistant", "content": "a"}
    elsewhere = f"{server.url}/cat.png"
    wrong = [attaching(elsewhere), attaching(f"data:image/png;base64,) ![]({elsewhere}"), said | {"reasoning": None}]
    wrong += [said | {"end": {"toString": 1}}, said | {"attachments": None}]
    chats = {}
    for index, (message, start) in enumerate([(said, 0), (said, -1), *((each, 0) for each in wrong)]):
        about = {"title": "<i>a</i>", "updated": 1, "revision": "r", "start": start}
        chats[f"chat:{index}"] = {"version": 1, "data": about}
        chats[f"messages:{index}"] = {"version": 1, "data": [message]}
    saved = json.dumps({"format": "runtime-core chats", "version": 1, "records": chats}).encode("utf-8-sig")
    page.set_input_files("#import-file", {"name": "x.json", "mimeType": "", "buffer": saved})
    expect(page.locator("#notices")).to_contain_text("Imported 1 chat. Left out: 6 damaged")
    expect(page.locator(".opener")).to_have_text("<i>a</i>")


def test_two_tabs_follow_one_another_and_lose_nothing(page, ask):
    ask.turn("one", "1")
    other = page.context.new_page()
    other.goto(page.url)
    expect(other.locator(".outcome")).to_contain_text("6 tokens")
    other.fill("#message", "two")
    expect(page.locator("#message")).to_have_value("two")
    slow = ask(page=other)
    expect(page.locator(".question")).to_have_text(["one", "two"])

    ask.turn("three", "3")
    slow.say("2")
    slow.finish()
    expect(other.locator("#notices")).to_contain_text("Both versions are kept")
    expect(page.locator(".opener:not([aria-current])")).to_have_text("one (copy)")
    for tab, answers in ((page, ["1", "", "3"]), (other, ["1", "2"])):
        tab.reload()
        expect(tab.locator(".answer")).to_have_text(answers)


def test_a_full_storage_is_told_and_nothing_is_lost(page, server, ask):
    devtools = page.context.new_cdp_session(page)
    devtools.send("Storage.overrideQuotaForOrigin", {"origin": server.url, "quotaSize": 1})
    try:
        ask.turn("one", "1")
        expect(page.locator("#notices")).to_contain_text("The browser's storage is full")
        press(page, "New chat")
        press(page, "one")
        expect(page.locator(".answer")).to_have_text("1")
        exported = json.loads(downloaded(page, lambda: press(page, "Export all")).read_text())
        assert {key.partition(":")[0] for key in exported["records"]} >= {"chat", "messages"}
    finally:
        devtools.send("Storage.overrideQuotaForOrigin", {"origin": server.url})
    page.fill("#message", "any change")
    expect(page.locator("#notices")).to_be_empty()
    page.reload()
    expect(page.locator(".answer")).to_have_text("1")


def test_records_that_cannot_be_read_are_left_alone(page, server, ask):
    about = {"version": 1, "data": {"title": "Torn", "updated": 1, "revision": "r", "start": 0}}
    odd = {"chat:a": {"version": 2, "data": "?"}, "chat:b": about, "messages:b": {"version": 1, "data": [None]}}
    odd |= {"chat:c": 5}
    for key, record in (odd | {"options": {"version": 2}}).items():
        records(page, key, record)
    page.goto(f"{server.url}/#a")
    page.reload()
    expect(page.locator("#notices")).to_contain_text("your options was saved by a newer version")
    press(page, "A chat that was saved by a newer version")
    expect(page.locator("#notices")).to_contain_text("That chat was saved by a newer version")
    press(page, "Torn")
    expect(page.locator("#notices")).to_contain_text("That chat is damaged")
    ask.turn("one", "1")
    expect(page.locator(".opener")).to_have_count(4)
    exported = json.loads(downloaded(page, lambda: press(page, "Export all")).read_text())["records"]
    assert {key: exported[key] for key in odd} == odd


def test_it_works_when_the_database_is_a_newer_one(page, ask):
    page.evaluate("new Promise((done) => indexedDB.open('runtime-core', 2).onsuccess = () => done())")
    page.reload()
    ask.turn("one", "1")
    expect(page.locator("#notices")).to_contain_text("Your latest changes are only in this tab")
    expect(page.locator(".opener")).to_have_text("one")
    assert "one" in downloaded(page, lambda: press(page, "Export all")).read_text()
    expect(page.locator("#notices")).to_contain_text("The file has only the changes")
    expect(page.locator("#notices")).not_to_contain_text("includes it")
