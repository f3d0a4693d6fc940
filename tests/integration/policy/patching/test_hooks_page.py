from scripts.hooks_page import PAGE, render


def test_the_page_of_hooks_and_diffs_is_current(zygote):
    assert PAGE.read_text() == zygote.run(render), "docs/hooks.md is stale; run scripts/list-hooks"
