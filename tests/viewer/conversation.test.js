// The conversation's rules, with no browser and no server. `npm run check` runs these.

import assert from "node:assert/strict";
import { test } from "node:test";
import { Conversation, chatFields, NO_CHAT } from "../../runtime/lensport/viewer/conversation.js";

const user = (content) => ({ role: "user", content });
const assistant = (content) => ({ role: "assistant", content });
const messagesOf = (conversation) => conversation.state.turns.map((turn) => turn.message);
const TOOLS = [{ type: "function", function: { name: "add" } }];

function say(conversation, text) {
  conversation.type("message", text);
  conversation.send();
}

function answer(conversation, text, outcome = "done") {
  conversation.begin(conversation.question);
  conversation.receive(text, outcome);
}

/** "Hi", and an answer that has come this far. */
function started(text, outcome) {
  const conversation = new Conversation(() => {});
  say(conversation, "Hi");
  answer(conversation, text, outcome);
  return conversation;
}

test("an answer becomes a turn when its run is over, and only once", () => {
  const conversation = started("Hel", "running");
  assert.deepEqual([messagesOf(conversation), conversation.current.incoming], [[user("Hi")], "Hel"]);
  conversation.receive("Hello", "done");
  conversation.receive("Hello", "done");
  assert.deepEqual(messagesOf(conversation), [user("Hi"), assistant("Hello")]);
  assert.deepEqual([conversation.answered, conversation.current.incoming], [true, null]);
});

test("an answer that was cut off says so, and asking again replaces it", () => {
  const conversation = started("Hel", "failed");
  assert.deepEqual([conversation.state.turns[1].partial, conversation.answered], ["failed", false]);
  conversation.type("message", "Half typed");
  assert.deepEqual(chatFields(conversation.question), { chat: [user("Hi")] });
  answer(conversation, "Hello");
  assert.deepEqual(conversation.state.turns[1], { message: assistant("Hello"), answer: true });
  assert.equal(conversation.state.message, "Half typed");
});

test("an answer stays until the run that replaces it has begun", () => {
  const conversation = started("Hello", "done");
  const { question } = conversation;
  assert.equal(messagesOf(conversation).length, 2);
  conversation.begin(question);
  assert.deepEqual(messagesOf(conversation), [user("Hi")]);
});

test("sending while an answer streams keeps what has come, and ignores the rest", () => {
  const conversation = started("Hel", "running");
  say(conversation, "More");
  conversation.receive("Hello", "stopped");
  assert.deepEqual(messagesOf(conversation), [user("Hi"), assistant("Hel"), user("More")]);
  assert.equal(conversation.state.turns[1].partial, "stopped");
});

test("a blank message is not sent, and an empty answer is no turn", () => {
  const conversation = started("", "done");
  say(conversation, " \n");
  assert.deepEqual(messagesOf(conversation), [user("Hi")]);
  conversation.clear();
  assert.throws(() => chatFields(conversation.question), /Type a message first/);
});

test("an answer to another question is not taken", () => {
  const conversation = started("Hel", "running");
  const { question } = conversation;
  conversation.change(0, { content: "Bye" });
  conversation.receive("Hello", "done");
  conversation.begin(question);
  conversation.receive("Hello", "done");
  assert.deepEqual(messagesOf(conversation), [user("Bye")]);
});

test("a changed answer is continued, and asking again starts from the change", () => {
  const conversation = started("Hello", "done");
  conversation.change(1, { content: "Well," });
  for (const more of [" yes", " no"]) {
    assert.deepEqual(chatFields(conversation.question), { chat: [user("Hi"), assistant("Well,")] });
    answer(conversation, more);
    assert.deepEqual(conversation.state.turns[1], {
      message: assistant(`Well,${more}`),
      answer: true,
      prefill: "Well,",
    });
  }
});

test("a transcript that ends with the assistant is read as it stands, also once it is changed", () => {
  const conversation = new Conversation(() => {});
  conversation.load({ chat: [user("U"), assistant("A")], tools: null, chat_template_kwargs: null });
  conversation.change(1, { content: "B" });
  answer(conversation, "more");
  assert.deepEqual(chatFields(conversation.question), {
    chat: [user("U"), assistant("B")],
    add_generation_prompt: false,
    continue_final_message: false,
  });
  assert.equal(messagesOf(conversation).length, 2);
  say(conversation, "Go on");
  assert.deepEqual(chatFields(conversation.question), { chat: [user("U"), assistant("B"), user("Go on")] });
});

test("a transcript reaches the request whole, whatever its first message is", () => {
  const firsts = [{ content: "Be\r\nbrief" }, { content: " " }, { content: "S", name: "rules" }, { content: [] }];
  for (const first of firsts) {
    for (const rest of [[], [user("U")]]) {
      const conversation = new Conversation(() => {});
      const chat = [{ role: "system", ...first }, ...rest];
      conversation.load({ chat, tools: TOOLS, chat_template_kwargs: { style: "dry" } });
      assert.deepEqual(chatFields(conversation.question), {
        chat,
        tools: TOOLS,
        chat_template_kwargs: { style: "dry" },
      });
    }
  }
});

test("a transcript starts clean, and its tools go when it does", () => {
  const second = { chat: [user("V")], tools: null, chat_template_kwargs: null };
  for (const end of [(each) => each.clear(), (each) => each.remove(0), (each) => each.load(second)]) {
    const conversation = started("Hel", "running");
    conversation.type("system", "Old");
    conversation.type("message", "Half typed");
    conversation.load({ chat: [user("U")], tools: TOOLS, chat_template_kwargs: null });
    conversation.receive("Hello", "stopped");
    const turns = [{ message: user("U"), pasted: true }];
    assert.deepEqual(conversation.state, { ...NO_CHAT, turns, extras: { tools: TOOLS } });
    end(conversation);
    assert.deepEqual(conversation.state.extras, {});
  }
});

test("a stored state is a copy, and gives the same conversation again through JSON", () => {
  const conversation = started("Hel", "failed");
  const stored = conversation.state;
  const again = new Conversation(() => {});
  again.restore(JSON.parse(JSON.stringify(stored)));
  stored.turns[0].message.content = "Changed outside";
  assert.deepEqual(again.state, conversation.state);
  assert.deepEqual(again.question.turns, [{ message: user("Hi") }]);
});
