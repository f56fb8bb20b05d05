// A telemetry API that logs JSON lines. Each line on standard input sets the injected fault.
import { spawn } from "node:child_process";
import { randomUUID } from "node:crypto";
import { createServer } from "node:http";
import { createInterface } from "node:readline";
import { setTimeout as sleep } from "node:timers/promises";

const [port, brokerPort] = process.argv.slice(2);
const publisher = spawn("mosquitto_pub", ["-h", "127.0.0.1", "-p", brokerPort, "-t", "readings", "-q", "1", "-l"]);
publisher.stdin.on("error", () => {});
let fault = "none";
createInterface({ input: process.stdin })
  .on("line", (line) => (fault = line))
  .on("close", () => {
    publisher.kill();
    process.exit();
  });

function writeLog(level, msg, fields) {
  console.log(JSON.stringify({ level, time: new Date().toISOString(), msg, ...fields }));
}

createServer(async (request, response) => {
  const reqId = randomUUID();
  const start = performance.now();
  writeLog("info", "incoming request", { reqId, method: request.method, url: request.url });
  if (request.method === "POST") {
    await sleep(2 + 6 * Math.random());
    if (Math.random() < (fault === "errors" ? 0.4 : 0.02)) {
      response.statusCode = 503;
      writeLog("warn", "reading rejected", { reqId });
    } else {
      publisher.stdin.write(`${(20 + 5 * Math.random()).toFixed(1)}\n`);
      writeLog("info", "reading published", { reqId });
    }
  } else {
    await sleep((fault === "slow" ? 8 : 1) * 20 * Math.exp(Math.random()));
    writeLog("info", "history loaded", { reqId, rows: Math.ceil(200 * Math.random()) });
  }
  response.end("ok");
  const responseTime = Math.round(performance.now() - start);
  writeLog("info", "request completed", { reqId, statusCode: response.statusCode, responseTime });
}).listen(Number(port), "127.0.0.1");
