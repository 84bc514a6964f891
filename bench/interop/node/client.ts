// Streams one answer with stubs generated from the protos: node dist/client.js HOST:PORT PROMPT
import { credentials } from "@grpc/grpc-js";
import { GenerateRequest, GenerateResponse, InferenceClient } from "./generated/dpmesh/v1/inference";

async function main(address: string, text: string) {
  const client = new InferenceClient(address, credentials.createInsecure());
  const request = GenerateRequest.fromPartial({ text, sampling: { maxTokens: 16, temperature: 0 } });
  const responses: AsyncIterable<GenerateResponse> = client.generate(request);
  for await (const response of responses) {
    console.log(JSON.stringify(response.outputs.map((output) => output.text).join("")));
  }
  client.close();
}

main(process.argv[2], process.argv[3]);
