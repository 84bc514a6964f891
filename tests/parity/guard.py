"""A --middleware such as platform teams write: it reads a request's headers, and adds to the reply's."""

from starlette.responses import JSONResponse


async def guard(request, call_next):
    if request.headers.get("x-team") == "banned":
        return JSONResponse({"error": "this team may not call the model"}, 403, {"x-refused-by": "guard"})
    response = await call_next(request)
    seen = (request.method, request.url.query, *request.headers.getlist("x-team"), request.client.host)
    key = request.headers.get("authorization", "") if "x-team" in request.headers else ""
    response.headers["x-seen"] = " ".join((*seen, key)).strip()
    return response
