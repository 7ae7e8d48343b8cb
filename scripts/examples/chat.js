// Text reaches the page through textContent alone, so that no reply can become markup.
const [connect, say, list, statusLine, thumbs] = ["connect", "say", "messages", "status", "thumbs"].map((id) =>
  document.getElementById(id),
);
let messages = [];

async function ask(path, body) {
  const response = await fetch(path, {
    method: body ? "POST" : "GET",
    headers: { authorization: `Bearer ${connect.token.value.trim()}`, "content-type": "application/json" },
    body: JSON.stringify(body),
  });
  const answer = response.status === 204 ? null : await response.json();
  if (!response.ok) throw new Error(answer.detail[0]?.msg ?? answer.detail);
  return answer;
}

function showingErrors(work) {
  return async (event) => {
    event.preventDefault();
    try {
      await work();
      statusLine.textContent = "";
    } catch (error) {
      statusLine.textContent = error.message;
    }
  };
}

function show(role, content) {
  const item = list.appendChild(document.createElement("li"));
  item.className = role;
  item.appendChild(document.createElement("p")).textContent = content;
  messages.push({ role, content });
  return item;
}

function showReply(run, reply) {
  const item = show("assistant", reply.text);
  item.append(thumbs.content.cloneNode(true));
  item.querySelector("small").textContent = `version ${reply.policy_version}`;
  const buttons = item.querySelectorAll("button");
  for (const button of buttons) {
    button.onclick = showingErrors(async () => {
      await ask(`${run}/feedback`, { id: reply.id, reward: Number(button.value) });
      for (const other of buttons) other.ariaPressed = other === button; // only once it is on disk
    });
  }
}

async function runningRun() {
  const run = `runs/${encodeURIComponent((await ask("runs", { recipe: say.recipe.value })).id)}`;
  while ((await ask(run)).state === "starting") {
    statusLine.textContent = "The model is starting.";
    await new Promise((resolve) => setTimeout(resolve, 500));
  }
  return run;
}

connect.onsubmit = showingErrors(async () => {
  const recipes = await ask("live");
  if (!recipes.length) throw new Error("None of the service's recipes has live.enable.");
  say.recipe.replaceChildren(...recipes.map((name) => new Option(name)));
  [connect.hidden, say.hidden] = [true, false];
  say.text.focus();
});

say.recipe.onchange = () => {
  messages = [];
  list.replaceChildren();
};

say.onsubmit = showingErrors(async () => {
  const content = say.text.value;
  say.send.disabled = say.recipe.disabled = true;
  try {
    const run = await runningRun();
    const reply = await ask(`${run}/chat`, { messages: [...messages, { role: "user", content }] });
    show("user", content);
    showReply(run, reply);
    say.text.value = "";
    say.scrollIntoView({ block: "nearest" });
  } finally {
    say.send.disabled = say.recipe.disabled = false;
  }
});
