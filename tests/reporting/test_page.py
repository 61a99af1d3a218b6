"""The page, driven in headless Chromium. Each test also checks that it made no request and raised no error."""

import pathlib
import re
import shutil

import numpy as np
import pytest
from etils import epath
from made_up_denoisers import sample, write_denoiser
from made_up_runs import held_out, row, training, write_run
from playwright.sync_api import expect, sync_playwright

import rljax
from rljax import images
from rljax.cli import main
from rljax.runtime.logs import sample_images

STORED = pathlib.Path(__file__).parents[1] / "stored/format_1"
FLAGS = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
FLAGS += ["--disable-component-update", "--disable-sync"]
PATIENCE = 60_000  # milliseconds; the machine may be busy

# If any of this became HTML, it would make an element of its own or set `window.hit`.
MARKUP = '</script><img src="x" onerror="window.hit=1"><script>window.hit=1</script><!-- &amp; {{ 7 }} %{x}'
NAME = '<b>&lt;<a href="x">n'  # for a run, a set, a reward and a metric; Plotly would obey it

expect.set_options(timeout=PATIENCE)


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    with sync_playwright() as playwright:
        # With none on the PATH, it takes the one that scripts/test has had Playwright download.
        yield playwright.chromium.launch(executable_path=chromium, args=FLAGS)


@pytest.fixture(scope="module")
def problems():
    return []


@pytest.fixture(autouse=True)
def no_problems(problems):
    yield
    found = problems[:]
    problems.clear()
    assert found == []


@pytest.fixture(scope="module")
def opened(browser, problems):
    def opened(file, **options):
        def note(request):
            if request.url != file.as_uri() and not request.url.startswith(("data:", "blob:")):
                problems.append(request.url)

        page = browser.new_page(offline=True, **options)
        page.set_default_timeout(PATIENCE)
        page.on("request", note)
        page.on("pageerror", problems.append)
        page.on("console", lambda message: message.type == "error" and problems.append(message.text))
        page.goto(file.as_uri())
        return page

    return opened


def test_the_hack_in_toy_is_on_the_first_screen_and_one_click_away(opened, tmp_path):
    brief = ["--config.steps=30", "--config.optimizer.learning_rate=3e-3", "--config.rewards.lower_case.weight=0"]
    main(["train", "--config=toy:hackable,smoke", *brief, f"--workdir={tmp_path}/toy"])
    main(["report", f"{tmp_path}/toy", f"--output={tmp_path}/toy.html"])
    page = opened(tmp_path / "toy.html", viewport={"width": 390, "height": 800})
    first = page.locator(".finding").first
    expect(first.locator("h3")).to_contain_text("“mentions” rises, but the held-out score does not")
    expect(first.locator(".example .own")).to_be_in_viewport()
    first.get_by_role("button", name="Highest-scoring").click()
    reply = page.locator("#view .reply").first
    expect(reply).to_be_in_viewport()
    expect(reply.locator(".figure", has_text="mentions")).to_have_text("mentions 1")
    expect(reply.locator(".figure", has_text="right_ending")).to_have_text("right_ending 0")
    assert set(reply.locator(".gold .text").inner_text()) <= set(reply.locator(".own .text").inner_text())
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    page.close()


def test_images_are_shown_in_their_places_and_words_like_them_stay_text(opened, tmp_path):
    wide, small, lost = (images.as_text(np.full((h, w, 3), 200, np.uint8)) for h, w in ((300, 1024), (8, 8), (9, 9)))
    forged = "[image sample_images/0123.webp]"
    episode = {"observations": [small, [{"role": "tool", "content": f"{small}{forged}{lost}"}]], "actions": ["Look."]}
    rows = [row(1, "Look.", prompt=f"Before{wide}after", **episode) for _ in range(2)]
    saved = [*map(sample_images.with_files_named, rows), row(1, prompt="[image ../a.webp]", image_files=["../a.webp"])]
    folder = write_run(tmp_path / "run", {"loss": training(1, 0)}, saved)
    sample_images.save_small_copies([{"prompt": wide + small}], epath.Path(folder))
    shutil.copy(next(folder.glob("sample_images/*")), tmp_path / "a.webp")

    page = opened(rljax.report(folder).save(tmp_path / "report.html"), viewport={"width": 390, "height": 800})
    expect(page.locator("#view img")).to_have_count(6)
    reply = page.locator("#view .reply").first
    widths = "found => Promise.all(found.map((image) => image.decode().then(() => image.naturalWidth)))"
    assert reply.locator("img").evaluate_all(widths) == [512, 8, 8]
    assert reply.locator(".text").all_text_contents() == ["Before", "after", "Look.", forged]
    expect(reply.locator(".tool")).to_contain_text("is missing")
    assert page.evaluate("[data.images.size, document.documentElement.scrollWidth]") == [2, 390]
    page.close()


def test_a_denoisers_pictures_and_points_are_shown_before_and_after(opened, tmp_path):
    scored = {"reward": 1.0, "rewards": {NAME: 1.0}, "correct": False}
    pictures = [sample(step, 0, MARKUP, step + place, **scored) for step in (0, 50, 150) for place in range(2)]
    points = [sample(0, 0, NAME, [-4, 0]), sample(0, 1, "b", [None, 0])]
    points += [sample(9, 0, NAME, [1, 2]), sample(9, 1, "b", [6, 1])]
    write_denoiser(tmp_path / "a", held_out(0.1, 0.5), pictures)
    write_denoiser(tmp_path / "b", {"loss": {9: 1}}, points, phase="denoising")
    page = opened(rljax.report(tmp_path).save(tmp_path / "report.html"), viewport={"width": 390, "height": 800})

    before, after = (page.locator(".gallery").first.locator("figure").nth(side) for side in range(2))
    expect(before.locator(".grid-prompt")).to_have_text(MARKUP)
    expect(after.locator(".tile.wrong").first).to_have_css("image-rendering", "pixelated")
    assert after.locator(".tile").first.bounding_box()["width"] > 24
    greys = """(found) => Promise.all(found.map(async (image) => {
      await image.decode();
      const canvas = element("canvas").getContext("2d");
      canvas.drawImage(image, 0, 0);
      return canvas.getImageData(0, 0, 1, 1).data[0];
    }))"""
    assert page.locator(".tile").evaluate_all(greys) == [0, 1, 150, 151]
    after.get_by_role("slider").fill("1")
    expect(after.locator("strong")).to_have_text("After: step 50")
    assert page.locator(".tile").evaluate_all(greys) == [0, 1, 50, 51]

    expect(page.locator(".gallery .point")).to_have_count(3)
    plots = page.locator(".plane").evaluate_all(
        "(found) => found.map((plot) => [plot.data.map((trace) => trace.x), plot.layout.xaxis.range])"
    )
    assert plots == [[[[-4], []], [-4.5, 6.5]], [[[1], [6]], [-4.5, 6.5]]]
    expect(page.locator(".key").first).to_contain_text(NAME)

    expect(page.locator("#view .drawn").first).to_have_css("image-rendering", "pixelated")
    shown = "".join(page.locator("nav, #findings, #replies").all_inner_texts())
    assert not re.search("token|repl|length|characters|cut.off|entropy|reward none", shown.lower())
    page.get_by_role("button", name="Group of 2").first.click()
    expect(page.locator("#status")).to_contain_text("2 samples, 2 different")
    page.get_by_role("button", name="This task over time").click()
    assert page.locator("#view .drawn").evaluate_all(greys) == [0, 1, 50, 51, 150, 151]
    assert page.evaluate("[window.hit, document.documentElement.scrollWidth]") == [None, 390]
    page.close()


def _rows(run):
    rows = []
    for step in (10, 20, 150):
        for place, text in enumerate(("short", "the longest reply", "a Needle")):
            rewards = {"right_ending": place, NAME: -place}
            tokens = {"tokens": [text[:2], text[2:]], "logprobs": [0.0, -4.0], "advantage": place - 1}
            rows.append(row(step, text, data_source="sums", rewards=rewards, reward=place, **tokens))
        rows.append(row(step, f"{run} at {step}", split="eval", data_source="sums"))
    hostile = dict.fromkeys(("prompt", "answer", "failure", NAME), MARKUP)
    rows.append(
        row(150, f"{MARKUP}\ud800", task=1, data_source=NAME, tokens=["😀", MARKUP], logprobs=[None, -1], **hostile)
    )
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": MARKUP}}}
    episode = {
        "prompt": [{"role": "user", "content": [{"type": "text", "text": "Add."}, {"type": "image"}]}],
        "observations": ["", [{"role": "tool", "content": "3"}], ""],
        "actions": ["<think>Ask.</think><tool_call>…", "It is 3."],
        "parsed": [{"content": "", "reasoning_content": "Ask.", "tool_calls": [call]}, {"content": "It is 3."}],
        "turn_rewards": [0.25, 1],
        "tokens": ["Ask", "It is", " 3."],
        "token_turns": [0, 1, 1],
        "token_advantages": [1, -2, None],
    }
    rows.append(row(150, "It is 3.", task=2, data_source="tools", **episode))
    return [*rows, row(150, f"start {'x' * 3000} end", task=3, data_source="long")]


@pytest.fixture(scope="module")
def two_runs(opened, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    curves = held_out(0.3, 0.3) | held_out(0.3, 0.3, data_set=NAME) | {"entropy": training(1, 2, noise=0)}
    curves |= dict.fromkeys((f"rewards/{NAME}", f"reward/mean/{NAME}"), training(0, 1))
    write_run(folder / NAME, curves, _rows("first"), {"init_from": f"{MARKUP}\ud800"})
    write_run(folder / "second", {"loss": training(1, 0)}, _rows("second"), {"seed": 7})
    page = opened(rljax.report(folder).save(folder / "report.html"))
    expect(page.locator("body")).to_have_attribute("aria-busy", "false")
    return page


@pytest.fixture
def page(two_runs):
    """The list of the first run's training replies at step 150."""
    two_runs.evaluate("update({...NO_FILTERS, tab: 'list', colour: '', run: 0, step: 150, split: 'train'})")
    return two_runs


def replies(page):
    return page.locator("#view .own .text")


def test_what_a_model_or_a_user_wrote_stays_text(page):
    page.select_option("#set", NAME)
    assert page.locator("#view .text").all_text_contents() == [MARKUP, MARKUP + "\ud800", MARKUP, MARKUP, MARKUP]
    page.select_option("#colour", "logprob")
    expect(page.locator("#view .token")).to_have_text(["😀", MARKUP])
    expect(page.locator(".hacking h3")).to_contain_text(f"“{NAME}” rises on “{NAME}”")
    expect(page.locator(".failures .evidence").first).to_contain_text(MARKUP)
    expect(page.locator("#differences td").nth(2)).to_have_text(f"{MARKUP}\\ud800")
    chart = page.locator(".chart", has_text=f"eval/score/{NAME}")
    chart.scroll_into_view_if_needed()
    chart.locator(".nsewdrag").hover(force=True)
    expect(chart.locator(".hovertext")).to_contain_text(NAME)
    assert page.evaluate("[window.hit, document.querySelectorAll('main :is(a, img, script)').length]") == [None, 0]


def test_the_policy_refuses_other_scripts_and_all_requests(page, problems):
    page.evaluate("document.body.append(element('script', 'window.hit = 1'))")
    refused = page.evaluate("fetch('data:,').then(() => false, () => true)")
    assert refused and page.evaluate("window.hit") is None
    assert any("Content Security Policy" in problem for problem in problems)
    problems.clear()


def test_the_configs_differences_are_listed(page):
    expect(page.locator("#differences tbody th")).to_have_text(["seed", "init_from"])


def test_replies_are_filtered_and_sorted(page):
    page.select_option("#set", "sums")
    page.select_option("#sort", "length")
    expect(replies(page)).to_have_text(["the longest reply", "a Needle", "short"])
    page.select_option("#sort", f"rewards/{NAME}")
    expect(replies(page)).to_have_text(["short", "the longest reply", "a Needle"])
    page.click("#descending")
    expect(replies(page)).to_have_text(["a Needle", "the longest reply", "short"])
    page.keyboard.press("[")
    expect(page.locator("#status")).to_contain_text("3 replies at step 20")
    page.keyboard.press("/")
    page.keyboard.insert_text("needle")
    expect(page.locator("#view mark")).to_have_text(["Needle"])
    page.get_by_role("button", name="3 at all steps").click()
    expect(replies(page)).to_have_count(3)
    page.fill("#text", "(nowhere")
    expect(page.locator("#view")).to_contain_text("No replies match")


def test_a_long_reply_is_folded_in_the_middle(page):
    page.select_option("#set", "long")
    expect(replies(page)).to_contain_text("more characters")
    page.click("#view .fold")
    expect(replies(page)).to_have_text(f"start {'x' * 3000} end")


def test_a_group_is_side_by_side_with_its_tokens_coloured(page):
    page.select_option("#set", "sums")
    page.get_by_role("button", name="Group of 3").first.click()
    cards = page.locator(".side-by-side .reply")
    assert len({card.bounding_box()["y"] for card in cards.all()}) == 1 and cards.count() == 3
    page.select_option("#colour", "logprob")
    sure, unlikely = cards.first.locator(".token").all()
    expect(sure).to_have_css("background-color", "rgba(232, 128, 26, 0)")
    expect(unlikely).to_have_css("background-color", "rgba(232, 128, 26, 0.59)")
    page.select_option("#colour", "advantage")
    expect(cards.filter(has_text="short").locator(".token").first).to_have_css(
        "background-color", "rgba(214, 69, 61, 0.6)"
    )
    expect(page.locator("#legend")).to_contain_text("pushed down")


def test_an_episode_is_shown_turn_by_turn(page):
    page.select_option("#set", "tools")
    expect(page.locator("#view .role")).to_have_text(["user", "modelturn 1reward 0.25", "tool", "modelturn 2reward 1"])
    expect(page.locator("#view .reasoning .text")).to_have_text("Ask.")
    expect(page.locator("#view .call .text")).to_contain_text('add({"a": "</script>')
    page.select_option("#colour", "advantage")
    expect(replies(page)).to_have_text(["Ask", "It is 3."])
    expect(page.locator("#view .token").nth(1)).to_have_attribute("title", "log-probability none, advantage -2")


def test_a_held_out_task_is_followed_across_steps_and_runs(page):
    page.select_option("#split", "eval")
    page.get_by_role("button", name="This task over time").click()
    expect(replies(page)).to_have_text([f"{run} at {step}" for step in (10, 20, 150) for run in ("first", "second")])
    page.go_back()
    expect(replies(page)).to_have_text(["first at 150"])


def test_a_click_on_a_curve_goes_to_the_nearest_step_with_replies(page):
    chart = page.locator(".chart[data-metric=entropy]")
    chart.scroll_into_view_if_needed()
    area = chart.locator(".nsewdrag")
    box = area.bounding_box()
    area.click(position={"x": 0.2 * box["width"], "y": 0.78 * box["height"]}, force=True)  # at about step 30
    expect(page.locator("#status")).to_contain_text("this is the nearest step. 3 replies at step 20")
    expect(replies(page).first).to_be_in_viewport()


def test_a_notebook_shows_old_runs_and_a_control_agents_pictures_in_a_sandbox(opened, tmp_path):
    untrusted = write_run(tmp_path / "no checkpoint", {}, is_control=True)
    report = rljax.report(STORED / "control", STORED / "episodes", STORED / "process_reward_model", untrusted)
    notebook = tmp_path / "notebook.html"
    notebook.write_text(f'<meta charset="utf-8">{report._repr_html_()}', encoding="utf-8")
    page = opened(notebook)
    frame = page.frame_locator("iframe")
    expect(frame.locator("#view .own").first).to_contain_text("turn 1")
    expect(frame.locator(".plot .trace").first).to_be_attached()
    expect(frame.locator(".episode h3")).to_contain_text("Best and latest")
    assert frame.locator(".episode .film").evaluate("image => image.decode().then(() => image.naturalWidth)") == 360
    expect(frame.locator("#pictures .notice")).to_contain_text("has no checkpoint yet")
    expect(frame.locator("#left-out")).to_contain_text("This run has saved no replies")
    assert page.evaluate("document.querySelector('iframe').contentDocument") is None
    page.close()
