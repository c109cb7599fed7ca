import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples" / "planners"


def test_the_demo_says_what_is_canned_and_runs_its_steps_in_order(cli):
    ran = cli("demo")
    assert ran.status == 0
    assert ran.out.startswith("The weather is canned and the model is scripted")
    marks = ["plan v1", "step_weather: calling weather.get_forecast", "step_advice: the", "step_answer: the"]
    assert (places := [ran.out.index(mark) for mark in marks]) == sorted(places)
    assert "\nTomorrow in Beijing: 22–30 °C, with a 60% chance of showers. Take an umbrella" in ran.out
    assert "plan v2" not in ran.out


def test_a_trace_shows_how_v1_became_v2(cli):
    run = cli("demo", "--replan", "--json").json
    assert "22–30" in run["output"]
    trace = cli("trace", run["run_id"]).out
    assert "because step 'step_weather' failed its check" in trace
    assert "step_weather (replaced): tool weather.get_backup_forecast" in trace
    assert "step_advice (kept)" in trace
    document = cli("trace", run["run_id"], "--json").json
    assert document["state"]["plan"]["version"] == 2
    full = cli("trace", run["run_id"], "--full").out
    assert all(f"#{event['seq']} " in full for event in document["events"])


def test_the_demo_talks_to_the_server_that_it_is_given(cli):
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            seen.append((self.headers["authorization"], self.rfile.read(int(self.headers["content-length"]))))
            self.send_response(200)
            self.send_header("content-type", "application/json")
            self.end_headers()
            choice = {"message": {"role": "assistant", "content": "Stay in."}, "finish_reason": "stop"}
            self.wfile.write(json.dumps({"choices": [choice]}).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/v1"
        ran = cli("demo", "--model", "openai:local", "--base-url", url, "--api-key", "sesame")
        server.shutdown()
    assert "\nStay in.\n" in ran.out and "scripted" not in ran.out
    assert [key for key, body in seen if b"showers_percent" in body] == ["Bearer sesame"] * 2


def test_retrieval_loosens_its_search_and_never_answers_from_nothing(cli):
    app = EXAMPLES / "retrieve.py"
    direct, loose = cli("run", app, "When do refunds arrive?"), cli("run", app, "Are returned parcels refundable?")
    assert direct.out == loose.out == "Refunds arrive within five working days.\n"
    assert "plan v2" in loose.err and "plan v2" not in direct.err
    nothing = cli("run", app, "Who founded Rome?")
    assert nothing.status == 1 and "asking the model" not in nothing.err


def test_research_has_a_child_for_each_topic(cli):
    ran = cli("run", EXAMPLES / "research.py", "solar, wind, coal", "--run-id", "r")
    assert ran.out == "Solar output peaks at midday. Wind is steadier at sea. Nothing is known about coal.\n"
    for story in (ran.err, cli("trace", "r").out):
        assert story.count(" > researcher starts") == story.count(" > researcher completed") == 3
        assert "study_2 > read_notes gave: Wind" in story
        assert story.rindex("researcher starts") < story.index("editor completed")
    children = cli("trace", "r", "--json").json["children"]
    assert [child["state"]["status"] for child in children] == ["completed"] * 3
