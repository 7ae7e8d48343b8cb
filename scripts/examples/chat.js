// Text reaches the page through textContent alone, so that no reply can become markup.
const ids = ["connect", "say", "recipe", "anew", "messages", "status", "thumbs"];
const [connect, say, recipe, anew, list, statusLine, thumbs] = ids.map((id) => document.getElementById(id));
const NOT_TRAINING = "Training has failed, and the service's log says why. Replies and ratings go on.";
const NOT_TRAINED = "This rating is saved, but the model will not learn from it.";
let token = "";
let messages = [];

// An error in words for the person at the page.
class Problem extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

function tell(text, isError = false) {
  const atEnd = list.scrollHeight - list.scrollTop - list.clientHeight < 8;
  statusLine.textContent = text;
  statusLine.className = isError ? "error" : "";
  if (atEnd) list.scrollTop = list.scrollHeight;
}

function wrongToken() {
  connect.hidden = false;
  list.scrollTop = list.scrollHeight;
  connect.token.focus();
  connect.token.select();
  return new Problem("The service does not accept this token. Enter the one that it was started with.");
}

async function ask(path, body) {
  if (!/^[ -~]+$/.test(token)) throw wrongToken(); // no other token can be sent
  const response = await fetch(path, {
    method: body ? "POST" : "GET",
    headers: { authorization: `Bearer ${token}`, "content-type": "application/json" },
    body: JSON.stringify(body),
  }).catch(() => {
    throw new Problem("The service does not answer. Try again once it is back.");
  });
  if (response.status === 401) throw wrongToken();
  const answer = await response.json().catch(() => null);
  if (response.ok && answer) return answer;
  const detail = answer?.detail?.[0]?.msg ?? answer?.detail;
  throw new Problem(detail ?? "The service could not do that. Its log says why.", response.status);
}

// `work` may give a note to show afterwards.
function showingErrors(work) {
  return async (event) => {
    event.preventDefault();
    try {
      tell((await work()) ?? "");
    } catch (error) {
      tell(error.message, true);
    }
  };
}

// Starts the recipe's run if the service has none, as after a restart.
async function runningRun(name) {
  for (;;) {
    const path = `runs/${encodeURIComponent((await ask("runs", { recipe: name })).id)}`;
    let run;
    while (["starting", "stopping"].includes((run = await ask(path)).state)) {
      tell("The model is starting.");
      await new Promise((resolve) => setTimeout(resolve, 500));
    }
    if (run.state === "failed") throw new Problem("The model could not start. The service's log says why.");
    if (["training", "serving"].includes(run.state)) return { path, note: run.error ? NOT_TRAINING : "" };
  }
}

function show(role, content) {
  const item = list.appendChild(document.createElement("li"));
  item.className = role;
  item.appendChild(document.createElement("p")).textContent = content;
  list.scrollTop = list.scrollHeight;
  return item;
}

function showReply(name, reply) {
  const item = show("assistant", reply.text);
  item.append(thumbs.content.cloneNode(true));
  item.querySelector("small").textContent = `version ${reply.policy_version}`;
  list.scrollTop = list.scrollHeight;
  const buttons = item.querySelectorAll("button");
  let rating = Promise.resolve(); // one at a time, so that the last click is the one that counts
  for (const button of buttons) {
    const rate = async () => {
      const run = await runningRun(name);
      const answer = await ask(`${run.path}/feedback`, { id: reply.id, reward: Number(button.value) }).catch((error) => {
        throw error.status === 422 ? new Problem("The service no longer has this reply, so it cannot be rated.") : error;
      });
      for (const other of buttons) other.ariaPressed = other === button; // only once it is on disk
      return run.note || (answer.will_train ? "" : NOT_TRAINED);
    };
    button.onclick = showingErrors(() => (rating = rating.then(rate, rate)));
  }
}

function explainRefusal(error) {
  if (error.status !== 422 || !/tokens|at most/.test(error.message)) return error;
  if (!messages.length) return new Problem("This message is too long for the model. Shorten it.");
  return new Problem("This chat is full. Press New chat, or shorten your message.");
}

function startAnew() {
  messages = [];
  list.replaceChildren();
  tell("");
}

connect.onsubmit = showingErrors(async () => {
  token = connect.token.value.trim();
  const names = await ask("live");
  if (!names.length) throw new Problem("The service has no recipe to chat with. Give it one with live.enable.");
  const chosen = recipe.value;
  recipe.replaceChildren(...names.map((name) => new Option(name, name, false, name === chosen)));
  connect.hidden = true;
  say.hidden = recipe.hidden = anew.hidden = false;
  say.text.focus();
});

recipe.onchange = startAnew;
anew.onclick = () => {
  startAnew();
  say.text.focus();
};

say.onsubmit = showingErrors(async () => {
  const name = recipe.value;
  const message = { role: "user", content: say.text.value };
  const item = show("user", message.content);
  say.text.value = ""; // now, since whatever is typed during the wait is the next message
  say.text.focus();
  say.send.disabled = recipe.disabled = anew.disabled = true;
  try {
    const run = await runningRun(name);
    tell("The model is writing.");
    const reply = await ask(`${run.path}/chat`, { messages: [...messages, message] });
    messages.push(message, { role: "assistant", content: reply.text });
    showReply(name, reply);
    return run.note;
  } catch (error) {
    item.remove();
    say.text.value = [message.content, say.text.value].filter(Boolean).join(" ");
    throw explainRefusal(error);
  } finally {
    say.send.disabled = recipe.disabled = anew.disabled = false;
  }
});
